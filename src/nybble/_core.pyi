"""The C++ core. Its checks raise ValueError, and guard against our own bugs, not users' input."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from nybble.backends.base import Chunk

_Vector: TypeAlias = NDArray[np.float32]

BUILD_TYPE: str
MAX_BAND_ROWS: int
SEGMENT_TOKENS: int
RANK_MULTIPLE: int
MAX_TAPS: int
MAX_HEAD_SIZE: int
MAX_ROUNDED_COLUMNS: int
MAX_STEP_TOKENS: int
MOST_EXPERT_ROWS: int  # the choices of tokens that one batch of experts takes
MAX_THREADS: int
MOMENT_BLOCK_WORDS: int
MOMENT_CHANNELS: int
MOMENT_TOKENS: int
PAGE_TOKENS: int
ROUNDED_ROWS: int
CODEBOOK_RUN: int
ROUNDING_SCRATCH_BYTES: int
SLICE_ROWS: int
STRIP_ROWS: int

def available_isas() -> list[str]: ...

class Layout(Enum):
    F32 = ...
    F16 = ...
    BF16 = ...
    FLAT4 = ...
    FLAT5 = ...
    FLAT6 = ...
    FLAT8 = ...
    OFFSET4 = ...
    OFFSET5 = ...
    FLATIQ4 = ...
    FLATFP4 = ...
    NESTED2 = ...
    NESTED3 = ...
    NESTED4 = ...
    NESTED5 = ...
    NESTED6 = ...
    NESTEDIQ4 = ...
    GROUPED2 = ...
    GROUPED3 = ...
    GROUPED4 = ...
    GROUPED8 = ...
    GROUPEDNF4 = ...
    TERNARY = ...
    NESTEDFP4 = ...
    GROUPEDFP8 = ...
    AFFINE2 = ...
    AFFINE3 = ...
    AFFINE4 = ...
    AFFINE5 = ...
    AFFINE6 = ...
    AFFINE8 = ...
    BINARY = ...
    BASE3 = ...
    IQ3S = ...
    IQ3XXS = ...
    IQ2S = ...
    IQ2XS = ...
    IQ2XXS = ...
    IQ1S = ...
    IQ1M = ...

class Placement(Enum):
    """See kernels/placement.h."""

    strips = ...
    by_input = ...
    transposed = ...
    by_output = ...

class Packing(Enum):
    stream = ...
    signed = ...
    nf4 = ...
    awq = ...

def lossless_layout(encoding: str) -> Layout: ...
def can_skip_weights(layout: Layout) -> bool:
    """Whether it has placements other than strips."""

def matrix_bytes(
    layout: Layout,
    n_out: int,
    n_in: int,
    block_groups: int,
    scale_type: Layout,
    placement: Placement,
) -> int:
    """Only grouped layouts heed `block_groups` and `scale_type`."""

def allocate(n_bytes: int) -> NDArray[np.uint8]:
    """Zeroed memory, on huge pages where the system offers them."""

class MappingGuard:
    """Turns a whole read-only file mapping to zeros where reading it would raise SIGBUS."""

    def __init__(self, mapping: NDArray[np.uint8]) -> None: ...
    @property
    def has_failed(self) -> bool: ...

class Codebook:
    def __init__(self, ranks: NDArray[np.uint8]) -> None:
        """For each entry, its 4 or 8 weights' ranks among the levels that the codebook uses."""

class Matrix:
    """Keeps nothing that it is given alive."""

    def __init__(
        self,
        layout: Layout,
        n_out: int,
        n_in: int,
        block_groups: int,
        scale_type: Layout,
        placement: Placement,
        storage: NDArray[np.uint8] | None,  # None is for an ExpertStore.
        band_rows: int = ...,
    ) -> None: ...
    def set_order(self, order: NDArray[np.int32], source_width: int) -> None:
        """Input i becomes the source's order[i], or zero for -1."""
    def set_codebook(self, codebook: Codebook) -> None: ...
    def set_hadamard(self, factors: NDArray[np.float32], size: int) -> None:
        """See kernels/layout.h."""
    def set_row_scales(self, scales: NDArray[np.float32]) -> None:
        """They multiply the rows, and are padded to whole strips."""

class Workers:
    """A thread pool and a kernel set. Calls from several threads take turns at it."""

    def __init__(self, isa: str, n_threads: int) -> None: ...
    @property
    def isa(self) -> str: ...
    @property
    def n_threads(self) -> int: ...
    def repack(
        self,
        matrix: Matrix,
        first_row: int,
        encoding: str,
        rows: NDArray[np.uint8],
        energies: NDArray[np.float32] | None = None,
    ) -> bool:
        """Fill rows from a multiple of STRIP_ROWS on. False for a bad weight or scale.

        Quantizing to a flat layout spares the inputs with the most `energies`, [n_in].
        """

    def rearrange(self, strips: Matrix, target: Matrix) -> None:
        """Fill a matrix of another placement. A transposed one is filled from its transpose."""

    def read_strip(self, matrix: Matrix, strip: int) -> NDArray[np.float32]:
        """Its weights, [n_in, STRIP_ROWS]."""

    def repack_grouped(
        self,
        matrix: Matrix,
        packing: Packing,
        words: NDArray[np.uint32],
        scales: NDArray[np.uint8],
        offsets: NDArray[np.uint8],
    ) -> None:
        """Fill a whole matrix. Scales and offsets are the bytes of [block, row], as stored."""

class GridStyle(Enum):
    centred = ...
    offset = ...
    zero = ...
    codebook = ...

class RoundingGrid:
    """The quantizer's rounding. kernels/rounding/arguments.h defines the arguments."""

    def __init__(
        self,
        style: GridStyle,
        group_size: int,
        block_size: int,
        n_levels: int,
        small_range: tuple[int, int],
        range_share: float,
        mean_share: float,
        headroom: float,
    ) -> None: ...
    def set_table(self, table: _Vector, cubic: _Vector) -> None: ...
    def set_codebook(
        self, eighths: NDArray[np.uint8], entries: NDArray[np.uint8], has_even_signs: bool
    ) -> None:
        """An entry is four indices into `eighths`, whose rows are the values of a quarter."""

    def round_span(
        self,
        weights: NDArray[np.float32],
        inputs: NDArray[np.int32],
        importance: _Vector,
        coupling: NDArray[np.float32] | None,
        carried: NDArray[np.float32] | None,
        candidates: NDArray[np.float32] | None,
        lines: NDArray[np.float32] | None,
        revises: bool,
        codes: NDArray[np.uint8],
        errors: NDArray[np.float32],
        chosen: NDArray[np.float32],
        scratch: NDArray[np.uint8],
    ) -> None:
        """Fill `codes`, `errors` and `chosen`, on this thread and without the GIL."""

def round_tokens(
    workers: Workers, x: NDArray[np.float32], weights: _Vector, out: NDArray[np.uint32]
) -> None:
    """Round up to MOMENT_TOKENS weighted rows into a block for each MOMENT_CHANNELS columns."""

def add_products(
    workers: Workers,
    left: NDArray[np.uint32],  # [runs of tokens, blocks, MOMENT_BLOCK_WORDS]
    first_row: int,
    right: NDArray[np.uint32],
    first_column: int,
    out: NDArray[np.float32],
) -> None:
    """Add to `out` the part of left.T @ right that starts there, on this thread."""

def time_reading(workers: Workers, memory: NDArray[np.uint8]) -> float:
    """Read `memory` once on all threads. Returns bytes a second."""

def time_dot_products(workers: Workers) -> float:
    """Run the dot product instruction for about 1 ms. Returns multiplications a second."""

class Activation(Enum):
    none = ...
    silu = ...
    gelu = ...
    gelu_tanh = ...
    relu = ...
    sigmoid = ...
    relu2 = ...
    clamped_swiglu = ...

class KVType(Enum):
    float16 = ...
    int8 = ...

def page_head_bytes(type: KVType, head_size: int, is_latent: bool = False) -> int: ...
def page_index_bytes(index_size: int, /) -> int: ...

class Embed:
    def __init__(self, table: Matrix, out: int, by_position: bool, factor: float) -> None: ...

class Norm:
    def __init__(
        self,
        source: int,
        out: int,
        subtract_mean: bool,
        weight: _Vector,
        bias: _Vector | None,
        epsilon: float,
        accumulate: bool,
        n_groups: int,
    ) -> None: ...

class Projection:
    gate_cap: float
    up_cap: float
    def __init__(
        self,
        weight: Matrix,
        out: int,
        bias: _Vector | None = None,
        activation: Activation = ...,
        gate: Matrix | None = None,
        gate_bias: _Vector | None = None,
        accumulate: bool = False,
        clip: float = 0,  # here and in Attend, 0 turns a setting off
        soft_cap: float = 0,
        factors: _Vector | None = None,
        rectified: bool = False,
    ) -> None: ...

class Gating:
    def __init__(self, scores: int, threshold: float) -> None: ...

class Linear:
    def __init__(
        self,
        source: int,
        projections: list[Projection],
        float_input: bool,
        n_dropped: int,
        importance: _Vector | None,
        gating: Gating | None,
    ) -> None: ...

class HeadLinear:
    def __init__(
        self, source: int, out: int, heads: list[Projection], first: int, float_input: bool
    ) -> None: ...

class Gate:
    def __init__(self, source: int, gate: int, out: int, activation: Activation) -> None: ...

class Scale:
    def __init__(
        self, source: int, out: int, factor: float, first: int, accumulate: bool
    ) -> None: ...

class Clamp:
    def __init__(self, source: int, out: int, least: float, most: float) -> None: ...

class ScaleByPosition:
    def __init__(self, buffer: int, strength: float, period: int) -> None: ...

class Convolve:
    tap_offsets: int | None
    def __init__(
        self,
        source: int,
        out: int,
        slot: int,
        taps: _Vector,  # [n_taps, width], flattened
        bias: _Vector | None,
        activation: Activation,
    ) -> None: ...

class DeltaRule:
    def __init__(
        self,
        qkv: int,
        alpha: int,
        beta: int,
        out: int,
        slot: int,
        n_key_heads: int,
        key_size: int,
        decay: list[float],
        alpha_bias: list[float],
        tiled: bool,
        epsilon: float,
    ) -> None: ...

class SelectiveScan:
    def __init__(
        self,
        xbc: int,
        steps: int,
        out: int,
        slot: int,
        n_groups: int,
        decay: list[float],
        step_bias: list[float],
        skip: list[float],
    ) -> None: ...

class StoreKV:
    def __init__(self, key: int, value: int, slot: int, rope: int | None) -> None: ...

class ClipHeads:
    def __init__(
        self,
        buffer: int,
        head_size: int,
        scales: list[float],
        limit: float,
        log_strength: float,
        log_floor: int,
    ) -> None: ...

class RelativeScores:
    def __init__(self, mixes: int, extent: int, profiles: _Vector) -> None: ...

class Attend:
    sink_scores: int | None
    relative: RelativeScores | None
    def __init__(
        self,
        query: int,
        out: int,
        slot: int,
        rope: int | None,
        n_heads: int,
        scale: float,
        window: int,
        soft_cap: float,
        slopes: list[float],
        log_length: int,
        sinks: list[float],
        blocks: int | None = None,
    ) -> None: ...

class StoreIndex:
    def __init__(self, key: int, slot: int, rope: int) -> None: ...

class ChooseBlocks:
    def __init__(self, query: int, out: int, slot: int, rope: int) -> None: ...

class MixStreams:
    def __init__(self, source: int, gates: int, out: int) -> None: ...

class WriteStreams:
    def __init__(self, source: int, out: int, gates: int | None) -> None: ...

class GateByKeys:
    def __init__(self, queries: int, keys: int, value: int, out: int) -> None: ...

class MixBlocks:
    def __init__(
        self, blocks: list[int], out: int, first: int, query: _Vector, epsilon: float
    ) -> None: ...

class BlendMessage:
    def __init__(self, pair: int, forget: int, gain: int, out: int) -> None: ...

class EncoderAttend:
    def __init__(
        self,
        query: int,
        key: int,
        value: int,
        out: int,
        head_size: int,
        scale: float,
        radius: int | None,
        angles: int | None,
        n_axes: int,
    ) -> None: ...

class WriteAngles:
    def __init__(self, out: int, rope: Rope) -> None: ...

class AddTokenTypes:
    def __init__(self, out: int, first: list[float], second: list[float]) -> None: ...

class ReadTokens:
    def __init__(self, out: int) -> None: ...

class StoredTable:
    """Points into `parts`, each [n_rows, row_bytes]. `rows_in_use` has room for a whole step's."""

    def __init__(
        self, encoding: str, parts: list[NDArray[np.uint8]], rows_in_use: Matrix
    ) -> None: ...

class EmbedStored:
    def __init__(self, out: int, table: StoredTable, factor: float) -> None: ...

class EmbedNgrams:
    def __init__(
        self,
        tokens: int,
        out: int,
        slot: int,
        table: StoredTable,
        multipliers: list[int],
        head_starts: list[int],
        head_sizes: list[int],
        end_token: int,
        factor: float,
    ) -> None: ...

class SharedExpert:
    def __init__(self, up: Projection, down: Projection, score: int | None) -> None: ...

class SigmoidRouting:
    def __init__(self, bias: list[float], factor: float, epsilon: float) -> None: ...

class Experts:
    def __init__(
        self,
        source: int,
        scores: int,
        out: int,
        ups: list[Projection],
        downs: list[Projection],
        n_chosen: int,
        renormalize: bool,
        float_input: bool,
        shared: SharedExpert | None,
        accumulate: bool,
        sigmoid: SigmoidRouting | None,
        is_routed: bool = False,
    ) -> None: ...

class Router:
    """Chooses as an Experts operation does."""

    def __init__(self, renormalize: bool, sigmoid: SigmoidRouting | None) -> None: ...
    def choose(
        self, scores: NDArray[np.float32], experts: NDArray[np.int64], weights: NDArray[np.float32]
    ) -> None:
        """Fill `experts`, in rising order, and `weights`. Both are [n_rows, n_chosen]."""

class FileError(Exception):
    """A file of an ExpertStore is changed, damaged or unreadable. The message is for the user."""

# Its matrices, each with its encoding and energies, and its ranges: a file's index, an offset and a
# length. Without encodings, it needs converting.
StoredExpert: TypeAlias = tuple[
    Sequence[tuple[Matrix, str | None, NDArray[np.float32] | None]], Sequence[tuple[int, int, int]]
]

class ExpertStore:
    """See runtime/expert_store.h. It does not keep the energies alive."""

    def __init__(
        self,
        workers: Workers,
        files: Sequence[tuple[bytes, str, bool]],  # The arguments of runtime/file.h's File.
        experts: Sequence[StoredExpert],
        convert: Callable[[int, int, Matrix], None],
        bounds: tuple[int, int] | None,
    ) -> None: ...
    def serve(self, op: Experts, first: int) -> None:
        """Give the operation the experts from `first` on. It does not keep the store alive."""
    def add_lookahead(
        self,
        first: int,
        source: int,
        router: Matrix,
        bias: list[float],
        sigmoid_bias: list[float],
        next_first: int,
    ) -> None:
        """`source` must be a buffer as wide as the router's inputs."""
    def restart_if_forked(self) -> None:
        """Call this before each step."""
    def set_limit(self, n_bytes: int) -> None: ...
    def fill(self, n_experts: int) -> bool: ...
    def fetch(self, experts: Sequence[int]) -> None: ...
    def packed(self, expert: int) -> NDArray[np.uint8]:
        """Its matrices, one after another. A bounded store, which may evict them, gives a copy."""
    def counts(self) -> tuple[int, int, int]: ...

class SelectOutputRows:
    def __init__(self, buffers: list[int]) -> None: ...

Operation: TypeAlias = (
    Embed
    | Norm
    | Linear
    | HeadLinear
    | Gate
    | Scale
    | Clamp
    | ScaleByPosition
    | StoreKV
    | Attend
    | EncoderAttend
    | WriteAngles
    | AddTokenTypes
    | Convolve
    | DeltaRule
    | SelectiveScan
    | Experts
    | SelectOutputRows
    | MixStreams
    | WriteStreams
    | GateByKeys
    | StoreIndex
    | ChooseBlocks
    | ReadTokens
    | EmbedNgrams
    | EmbedStored
    | MixBlocks
    | BlendMessage
    | ClipHeads
)

class Rope:
    def __init__(self, frequencies: _Vector, adjacent: bool, magnitude: float) -> None: ...

class KVSlot:
    def __init__(
        self, n_kv_heads: int, head_size: int, group: int, is_latent: bool, index_size: int
    ) -> None: ...

class RecurrentSlot:
    def __init__(self, n_rows: int, width: int) -> None: ...
    @property
    def n_bytes(self) -> int: ...

class Program:
    def __init__(
        self,
        buffer_widths: list[int],
        logits: int,
        operations: list[Operation],
        kv_slots: list[KVSlot],
        group_windows: list[int],  # 0 keeps every position
        kv_type: KVType,
        recurrent_slots: list[RecurrentSlot],
        ropes: list[Rope],
        max_rows: int,
        integer_attention: bool,
    ) -> None: ...

class Model:
    """Keeps `workers` and `weights`, the matrices' storage, alive. See backends/base.py."""

    def __init__(self, workers: Workers, program: Program, weights: object) -> None: ...
    def add_adapter(
        self, updates: tuple[tuple[int, int, bool, NDArray[Any], NDArray[Any], float], ...]
    ) -> int:
        """Keeps a LoRA adapter, and returns the number by which chunks choose it.

        An update is an operation, a projection, whether it is for the gate, `down`, `up` and a
        scale. core/kernels/low_rank_arguments.h has the factors' layout.
        """

    def allocate_page(self, group: int) -> int: ...
    def free_page(self, group: int, page: int) -> None: ...
    def copy_page(self, group: int, source: int, target: int) -> None: ...
    def allocate_state(self) -> int: ...
    def free_state(self, state: int) -> None: ...
    def page_memory(self, group: int, page: int) -> NDArray[np.uint8]: ...
    def state_memory(self, state: int) -> NDArray[np.uint8]: ...
    def rewind_state(self, chunk_index: int, n_tokens: int) -> None: ...
    def shared_seconds(self) -> float:
        """The time that the pool's threads have spent on jobs that they shared."""

    def operation_seconds(self) -> list[float]:
        """The time that each operation has taken in all steps so far."""

    def step(
        self, chunks: Sequence[Chunk], logits: NDArray[np.float32], should_stop: Callable[[], bool]
    ) -> bool: ...
    def begin(self, chunks: Sequence[Chunk], logits: NDArray[np.float32] | None) -> None:
        """The caller keeps `logits` alive until the last `run`."""

    def run(self, start: int, stop: int, should_stop: Callable[[], bool]) -> bool: ...
    def rows(self, buffer: int) -> NDArray[np.float32]: ...
    def weight_counts(self) -> tuple[float, float]: ...

class Sampler:
    """Logit bias, penalties, filters, temperature, draw. Not thread-safe."""

    def __init__(
        self,
        *,
        temperature: float,  # 0 is greedy
        temperature_first: bool,  # whether top-p and min-p see the logits after the temperature
        top_k: int,  # 0 is off
        top_p: float,  # 1 is off
        min_p: float,  # 0 is off
        repeat_penalty: float,
        repeat_last_n: int,  # the window of repeat_penalty; -1 is all the tokens
        presence_penalty: float,
        frequency_penalty: float,
        logit_bias: Sequence[tuple[int, float]],  # -inf bans a token
        seed: int,  # 0 to 2**64 - 1
        top_n_sigma: float = 0,  # 0 is off
        typical_p: float = 1,
        xtc_probability: float = 0,
        xtc_threshold: float = 0.1,
    ) -> None: ...
    def count(self, start: int, tail: Sequence[int], n_prompt: int) -> None:
        """Keep the first `start` of the tokens that the penalties count, and append `tail`.

        The presence and frequency penalties leave out the first `n_prompt` tokens.
        """

    def sample(
        self,
        logits: NDArray[np.float32],
        position: int,
        penalties: Sequence[tuple[int, float]] = (),
    ) -> int:
        """Pick from one row less `penalties`, leaving it unchanged.

        The draw depends only on the seed and `position`. Returns -1 if the row holds a NaN or
        +inf, or if every token is banned.
        """

def replay_dispatches(
    set_pipeline: int,
    set_bind_group: int,
    dispatch: int,
    compute_pass: int,
    dispatches: NDArray[np.uint64],
    /,
) -> None:
    """Call wgpu's three functions for each row of [pipeline, bind group, x, y, z].

    Functions and objects are given by their addresses, which nothing checks.
    """

class GpuMapping:
    """Receives the outcome of one call of wgpuBufferMapAsync."""

    @staticmethod
    def callback() -> int:
        """The address of a WGPUBufferMapCallback."""

    def share(self) -> int:
        """The callback's first user data, for one call."""

    @property
    def status(self) -> int:
        """0 until the callback has run."""

    def wait(self, poll_device: int, device: int, submission: int, spin_s: float, /) -> None:
        """Poll for up to `spin_s`. If there is still no status, sleep until the submission ends."""

def find_repeats(tokens: Sequence[int], least: int) -> dict[int, int]:
    """Each token that has followed a copy of the last `least` or more, and its longest copy."""

def log_probabilities(
    logits: NDArray[np.float32], token: int, n_top: int
) -> tuple[float, list[tuple[int, float]]]:
    """Log-softmax of one row: the value for `token`, and the `n_top` best, likeliest first."""
