"""Runs the command line under Accelerate's real FSDP 2, which by itself it turns on only for accelerators."""

import sys

from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FSDPModule

from reflectgym.cli.main import main

initialise, unshard, gathers = AcceleratorState.__init__, FSDPModule.unshard, []


def with_fsdp(self, *arguments, **options):
    initialise(self, *arguments, **options)
    self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
    self.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )


if __name__ == "__main__":
    AcceleratorState.__init__ = with_fsdp
    FSDPModule.unshard = lambda self: gathers.append(self) or unshard(self)
    main(["train", *sys.argv[1:]])
    assert gathers, "The model was never sharded."
