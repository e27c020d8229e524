"""The built-in engine's key-value caches: a plain one and a packed one."""

import math
import mmap
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import Cache

from reflectgym.inference.adapters import Model
from reflectgym.inference.attention import attend_to_prefix, run_packed

GROWTH = 128  # how many tokens a cache grows by
JOINT_COST, CALL_COST = 0.7, 200  # of a key in joint attention, and of a call, in keys attended to apart
CPU_RESERVE = 2048  # how many tokens a cache can grow by before it has to be copied


class Decoder(Protocol):
    """Computes next-token logits for a changing set of sequences, and keeps their key-value cache."""

    shares_twins: bool
    """Whether equal sequences may be passed as one, because their cache is cheap to copy when they part."""

    def begin_turn(self, key: int) -> None:
        """Note that a sequence starts a new turn, whose context may differ from its last."""
        ...

    def next_logits(
        self,
        sequences: Mapping[int, list[int]],
        drafts: Mapping[int, list[int]],
        resting: Collection[int] = (),
    ) -> Tensor:
        """Compute the logits that follow each sequence.

        Args:
            sequences: The token ids, by key. Within a turn, a key's sequence may only grow.
            drafts: The tokens that are guessed to follow each sequence.
            resting: The keys that skip this pass and keep their cache. Any other key loses its cache.

        Returns:
            For each key in turn, a row after its sequence, and a row after each token of its draft.
        """
        ...


class PlainDecoder:
    """Runs one sequence at a time, each with the model's own cache. It serves any architecture."""

    shares_twins = False  # a sequence that parts from its twin would be read again from its start

    def __init__(self, model: Model) -> None:
        self.model = model
        self._caches: dict[int, tuple[Cache | None, list[int]]] = {}
        # The layers of the first Mamba, as in Jamba, drop their state when they get several tokens.
        self._grows_by_one = any(".dt_proj" in name for name, _ in model.named_parameters())

    def begin_turn(self, key: int) -> None:
        """Do nothing, since each pass checks for itself whether a sequence has only grown."""

    def next_logits(
        self,
        sequences: Mapping[int, list[int]],
        drafts: Mapping[int, list[int]],
        resting: Collection[int] = (),
    ) -> Tensor:
        """Compute the logits that follow each sequence. There must be no drafts."""
        assert not any(drafts.values()), "Not every model's cache can take back a wrong guess."
        self._caches = {key: self._caches.get(key, (None, [])) for key in (*sequences, *resting)}
        logits = []
        for key, ids in sequences.items():
            cache, known = self._caches[key]
            added = len(ids) - len(known)
            if added < 1 or (added > 1 and self._grows_by_one) or ids[: len(known)] != known:
                cache, known = None, []
            new = torch.tensor([ids[len(known) :]], device=self.model.device)
            output = self.model(input_ids=new, cache=cache, use_cache=True, logits_to_keep=1)
            self._caches[key] = (output.cache, list(ids))
            logits.append(output.logits[0, -1])
        return torch.stack(logits)


class _Growth:
    """A slot that takes its next token and any draft, so that it holds `end` tokens."""

    def __init__(self, slot: int, new: int, end: int) -> None:
        self.new, self.end = new, end
        self.held = slice(slot, slot + 1), slice(None), slice(end)
        self._mask: Tensor | None = None

    def mask(self, query: Tensor) -> Tensor | None:
        """What hides a draft's later tokens. It is made once for all layers."""
        if self._mask is None and self.new > 1:
            future = query.new_full((self.new, self.end), -torch.inf).triu_(self.end - self.new + 1)
            self._mask = future.repeat_interleave(query.shape[2] // self.new, 0)
        return self._mask


@dataclass(frozen=True)
class _Prefill:
    """A slot that takes a new context: `[held, start)` is copied, and `[start, end)` computed."""

    slot: int
    donor: int
    held: int
    start: int
    end: int
    offset: int  # where its first computed token lies in the packed row


class PackedDecoder:
    """One pass serves sequences that are decoding and sequences that are reading an observation.

    Each sequence has a slot in one cache. A prefix that any slot holds is copied, never computed again.
    """

    shares_twins = True

    def __init__(self, model: Model, slots: int) -> None:
        self.model = model
        self._tokens = np.full((slots, 0), -1)  # what each slot holds
        self._lengths = [0] * slots  # without drafts
        self._slot_of: dict[int, int] = {}
        self._layers: dict[int, list[Tensor]] = {}  # keys and values: [slots, heads, capacity, head size]

    def begin_turn(self, key: int) -> None:
        """Make the next pass match the key's sequence against the cache afresh."""
        if key in self._slot_of:
            self._lengths[self._slot_of[key]] = 0

    def next_logits(
        self,
        sequences: Mapping[int, list[int]],
        drafts: Mapping[int, list[int]],
        resting: Collection[int] = (),
    ) -> Tensor:
        """Compute the logits that follow each sequence and its draft, in one pass."""
        present = {*sequences, *(key for key in resting if key in self._slot_of)}
        count, longest = len(present), max(len(sequences[key]) + len(drafts[key]) for key in sequences)
        if longest >= self._tokens.shape[1]:  # the last column stays spare
            extra = longest + GROWTH - self._tokens.shape[1]
            self._tokens = np.pad(self._tokens, ((0, 0), (0, extra)), constant_values=-1)
        # Live sequences fill the first slots, so that attention reads one slice of the cache.
        staying = {key: slot for key, slot in self._slot_of.items() if key in present and slot < count}
        free = iter(sorted(set(range(count)) - set(staying.values())))
        self._slot_of = staying | {key: next(free) for key in sequences if key not in staying}

        growing = [key for key in staying if key in sequences and self._has_grown(key, sequences[key])]
        single = [key for key in growing if not drafts[key]]
        # Joint attention reads every slot to the longest's end, but saves a call for each sequence.
        pays = JOINT_COST * count * longest + CALL_COST < sum(len(sequences[k]) + CALL_COST for k in single)
        joint = single if pays else []
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        rows: dict[int, range] = {}
        device = self.model.device
        self._apart = []
        for key in dict.fromkeys(joint + growing):
            new, slot, start = sequences[key][-1:] + drafts[key], staying[key], len(sequences[key]) - 1
            self._tokens[slot, start:] = -1  # what is left of a wrong draft
            self._tokens[slot, start : start + len(new)] = new
            if len(rows) >= len(joint):
                self._apart.append(_Growth(slot, len(new), start + len(new)))
            rows[key] = range(len(ids), len(ids) + len(new))
            ids += new
            positions += range(start, start + len(new))
            slots += [slot] * len(new)
        self._joint, self._places = (
            len(joint),
            torch.tensor([slots, positions], dtype=torch.long, device=device),
        )
        self._prefills = []
        for key, sequence in sequences.items():
            if key not in rows:
                whole, wanted = sequence + drafts[key], 1 + len(drafts[key])
                prefill = self._plan_prefill(self._slot_of[key], whole, wanted, len(ids))
                self._prefills.append(prefill)
                ids += whole[prefill.start :]
                positions += range(prefill.start, prefill.end)
                rows[key] = range(len(ids) - wanted, len(ids))
            self._lengths[self._slot_of[key]] = len(sequence)
        lengths = torch.tensor(self._lengths[:count], device=device)
        self._visible = (torch.arange(longest, device=device) < lengths[:, None])[:, None, None]
        return run_packed(self.model, ids, positions, [row for key in sequences for row in rows[key]], self)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Write one layer's new keys and values to the cache, and attend to it."""
        stores = self._stores(layer, key, value)
        slots, positions = self._places
        for store, new in zip(stores, (key, value), strict=True):
            store[slots, :, positions] = new[:, : len(slots)].transpose(0, 1)
        outputs = []
        if self._joint:
            outputs.append(self._attend_jointly(query[:, : self._joint], stores, scale))
        if self._apart:
            outputs.append(self._attend_apart(query[:, self._joint : len(slots)], stores, scale))
        for fill in self._prefills:
            own = slice(fill.offset, fill.offset + fill.end - fill.start)
            keys, values = (store[fill.slot, :, : fill.end] for store in stores)
            for store, held, new in zip(stores, (keys, values), (key, value), strict=True):
                if fill.held < fill.start:
                    held[:, fill.held : fill.start] = store[fill.donor, :, fill.held : fill.start]
                held[:, fill.start :] = new[:, own]
            outputs.append(attend_to_prefix(query[:, own], keys, values, scale))
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def _has_grown(self, key: int, sequence: list[int]) -> bool:
        """Whether the key's slot holds all of its sequence but the last token, through any right guesses."""
        slot = self._slot_of[key]
        known, held = self._lengths[slot], self._tokens[slot]
        return 0 < known < len(sequence) and held[known : len(sequence) - 1].tolist() == sequence[known:-1]

    def _attend_apart(self, query: Tensor, stores: list[Tensor], scale: float | None) -> Tensor:
        (heads, _, size), (keys, values) = query.shape, stores
        copies = heads // keys.shape[1]
        # Heads that share keys act as several queries of one head, so the cache is read once.
        grouped = query.unflatten(0, (-1, copies)).transpose(1, 2).reshape(1, keys.shape[1], -1, size)
        pieces = grouped.split([copies * one.new for one in self._apart], 2)
        outputs = [
            scaled_dot_product_attention(own, keys[one.held], values[one.held], one.mask(own), scale=scale)
            for one, own in zip(self._apart, pieces, strict=True)
        ]
        return torch.cat(outputs, 2)[0].unflatten(1, (-1, copies)).transpose(1, 2).flatten(0, 1)

    def _attend_jointly(self, query: Tensor, stores: list[Tensor], scale: float | None) -> Tensor:
        slots, (count, *_, longest) = self._places[0, : self._joint], self._visible.shape
        keys, values = (store[:count, :, :longest] for store in stores)
        queries = query.new_zeros(count, query.shape[0], query.shape[2])
        queries[slots] = query.transpose(0, 1)
        grouped = queries.unflatten(1, (keys.shape[1], -1))
        output = scaled_dot_product_attention(grouped, keys, values, self._visible, scale=scale)
        return output.flatten(1, 2)[slots].transpose(0, 1)

    def _plan_prefill(self, slot: int, sequence: list[int], wanted: int, offset: int) -> _Prefill:
        matches = self._tokens[:, : len(sequence)] == sequence
        matches[:, -wanted] = False  # the tokens whose logits are wanted are always computed
        shared = matches.argmin(1)
        donor = int(shared.argmax())
        self._tokens[slot, : len(sequence)] = sequence
        self._tokens[slot, len(sequence) :] = -1
        return _Prefill(slot, donor, int(shared[slot]), int(shared[donor]), len(sequence), offset)

    def _stores(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        slots, capacity = self._tokens.shape
        if layer not in self._layers:
            self._layers[layer] = [x.new_empty(slots, x.shape[0], 0, x.shape[2]) for x in (key, value)]
        if self._layers[layer][0].shape[2] < capacity:
            self._layers[layer] = [_grown(store, capacity) for store in self._layers[layer]]
        return self._layers[layer]


def _grown(store: Tensor, capacity: int) -> Tensor:
    """Return a larger cache. Its new part holds zeros, since a mask would not hide a NaN."""
    slots, heads, held, size = store.shape
    if store.stride(1) >= capacity * size:
        return store.as_strided((slots, heads, capacity, size), store.stride())
    if store.is_cpu:
        grown = _lazy_zeros((slots, heads, capacity + CPU_RESERVE, size), store.dtype)[:, :, :capacity]
    else:
        grown = store.new_zeros(slots, heads, capacity, size)
    grown[:, :, :held] = store
    return grown


def _lazy_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Only the pages that are written take memory, so a short episode does not pay for the longest."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_NOHUGEPAGE"):
        with suppress(OSError):  # a kernel without huge pages refuses the advice
            pages.madvise(mmap.MADV_NOHUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
