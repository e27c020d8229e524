"""Settings of the retriever's training. They live apart so that reading them imports no torch."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field

from reflectgym.settings import Count, NonNegative, Positive, Section

HeldOutShare = Annotated[float, Field(ge=0, le=0.9)]


@dataclass
class RetrieverTraining(Section):
    """The `algo.KEY=` settings of `algo=retriever`."""

    section: ClassVar[str] = "algo"

    name: str = "retriever"
    """What `algo=` calls it."""
    generative_weight: NonNegative = 0.0
    """The weight of the generative branch's loss. 0 trains the dense branch alone."""
    calibration_weight: NonNegative = 0.3
    """The weight of the loss that keeps the tools of training from outranking tools that are added later."""
    temperature: Annotated[float, Field(ge=0.001)] = 0.1
    """The temperature of the contrastive loss."""
    epochs: Positive = 12
    """How many passes to make over the queries, with the transformer fixed."""
    min_steps: Count = 200
    """The fewest updates. A small data set gets more epochs, to reach it."""
    batch_size: Positive = 256
    """How many queries go into one update."""
    learning_rate: Annotated[float, Field(ge=1e-8, le=1)] = 5e-3
    """The peak learning rate. The rate warms up, and then decays linearly."""
    weight_decay: NonNegative = 0.05
    """AdamW's weight decay."""
    negatives: Count = 1024
    """How many tools are drawn as negatives for each update, beside the batch's gold tools."""
    max_distractors: Count = 5000
    """The most tools that are never gold and are encoded only to serve as negatives."""
    lora_epochs: Count = 0
    """How many further passes train the transformer too, through a LoRA. 0 leaves it frozen."""
    lora_layers: Positive = 2
    """How many of the transformer's last layers get that LoRA."""
    lora_rank: Positive = 16
    """The LoRA's rank."""
    lora_learning_rate: Annotated[float, Field(ge=1e-8, le=1)] = 3e-3
    """The LoRA's peak learning rate."""
    lora_batch_size: Positive = 32
    """How many queries go into one update of the LoRA."""
    lora_tools: Annotated[int, Field(ge=2)] = 4
    """How many tools go through the transformer in each such update. The rest keep their last vectors."""
    anchor_weight: NonNegative = 3.0
    """The weight of the loss that keeps the transformer's vectors close to the starting encoder's."""
    levels: Positive = 3
    """How many codewords describe a tool."""
    codes: Annotated[int, Field(ge=2)] = 32
    """The size of each level's codebook."""
    train_split: str | None = None
    """The split to train on. By default it is `train`, or else `dev`, or else `all`."""
    held_out_queries: HeldOutShare = 0.0
    """The share of the train split's queries to hold out. Above 0, results are on those, and not on test."""
    held_out_tools: HeldOutShare = 0.0
    """The share of the gold tools to hold out in the same way, with every query that needs one of them."""
