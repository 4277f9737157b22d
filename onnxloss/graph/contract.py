"""What the graphs and the code that runs them agree on. Importing this loads no ONNX library."""

from dataclasses import dataclass, field
from enum import Enum

IGNORE = -100  # a label that is not scored, as in transformers
HIDDEN_KEY = -1e30  # added to the attention score of a hidden key: finite, so that no row of a softmax is all -inf
LAYER_PREFIX = "onnxloss.layer."  # the hidden states after layer N are the value of this name, plus N
EMBEDDING_INDEX = "embedding_index"  # a body input; see `EmbeddingTable`
ONE_TEXT_A_ROW = "one_text_a_row"  # a body input on a GPU: attention needs no mask in this batch
PAST_PLACES = "past_places"  # a body input; see graph/lowering/past_attention.py
QUERY_BLOCKS = "query_blocks"  # a body input; see graph/lowering/bounded_attention.py
HEADS_AT_A_TIME = 2  # there, while a row is taken whole
WIDTH_MULTIPLE = 16  # with a mask, a GPU's fused attention takes only rows whose width is a multiple of this


class TokenSet(Enum):
    """The tokens of a batch that some steps of a masked or an encoder-decoder model are computed for.

    graph/token_sets.py explains them. Each value is stored in cores, and begins the names of two body inputs.
    """

    SCORED = "scored"  # the masked positions, or those that are classified
    FIRST = "first"  # each row's first token, by which most encoders classify the row
    SOURCES = "sources"  # those of the encoder, without padding
    CROSSED = "crossed"  # the same, as the decoder's rows see them: each row has a copy of its source
    TARGETS = "targets"  # those of the decoder, without padding, and a prefix that targets share only once

    @property
    def kept_input(self) -> str:
        """int64 [kept]: where each token of the set is in the flattened batch."""
        return f"{self.value}/kept"

    @property
    def places_input(self) -> str:
        """int64 [rows, columns]: for each token of the batch, the index of the kept one that stands for it."""
        return f"{self.value}/places"


class AttentionLowering(Enum):
    """What a marked attention node becomes in the body. graph/lowering/body.py builds each."""

    BLOCKS = "a loop over blocks of queries"
    GPU_KERNELS = "a causal kernel where each row holds one text, and else a masked one"
    GPU_KERNELS_WITH_FLASH = "the same, with grouped heads, windows, soft caps and sinks inside fp16's causal kernel"
    WHOLE_ROWS = "whole rows at once, in standard operators"
    BOUNDED = "standard operators, on as many heads or queries at a time as fit in one buffer"


class Halves(Enum):
    """What a device does with the products of an fp16 folder. graph/precision/fp16/wide.py has the reasons."""

    AS_STORED = "ONNX Runtime's CPU provider computes them in fp32 by itself"
    WIDE_LOGITS = "they are in fp16, but for the output projection"
    WIDE_PRODUCTS = "all are in fp32, from fp16 weights"


class Extra(Enum):
    """Outputs of the head that are computed together, or not at all. graph/lowering/head.py defines them."""

    MOMENTS = ("log_prob", "entropy", "variance")
    RANKS = ("rank", "argmax")
    ALTERNATIVES = ("top_ids", "top_log_probs", "candidate_log_probs")  # these need MOMENTS
    SETS = ("set_log_probs",)
    LOG_PROBS = ("log_probs", "log_total")

    @property
    def switch(self) -> str:
        return f"want_{self.name.lower()}"


class Reduction(Enum):
    """What the head makes of the logits. Each value lists its outputs."""

    LOSS = ("loss", "greedy")
    DETAILS = (*LOSS, *Extra.MOMENTS.value, *Extra.RANKS.value)
    DISTRIBUTION = (*LOSS, *Extra.MOMENTS.value, *Extra.ALTERNATIVES.value)
    RANKED = (*DETAILS, *Extra.ALTERNATIVES.value)
    EVERYTHING = (*RANKED, *Extra.SETS.value)
    LOG_PROBS = ("loss", *Extra.LOG_PROBS.value)  # as wide as the vocabulary, so ask for one slice at a time

    def has(self, extra: Extra) -> bool:
        return extra.value[0] in self.value


@dataclass(frozen=True)
class Lowering:
    """The choices that turn a core into a body and a head. Each provider has its own."""

    attention: AttentionLowering
    tile_width: int  # how many logits of a position the head computes at a time
    standard_operators: bool = False  # Gelu and RMSNorm are spelt out, and no head has an If
    portable_weights: bool = False  # see `WeightFormat.to_standard_operators`
    unfused: bool = False  # ONNX Runtime may not join nodes into kernels of its own either
    has_log_softmax: bool = True  # the provider has a kernel for it
    has_bf16: bool = False  # it can widen such weights in each run. Otherwise that is done once, as they load.
    halves: Halves = Halves.AS_STORED
    widens_in_each_run: bool = False  # an fp16 weight is not widened once, as it loads, which would double its memory
    stay_in_fp16: bool = False  # see graph/precision/fp16/stay_in_fp16.py
    simulates_fp16: bool = False  # see graph/precision/fp16/simulation.py
    logic_in_floats: bool = False  # see graph/lowering/logic_in_floats.py
    uneven_rows: bool = False  # see graph/lowering/uneven_rows.py
    linear_attention: bool = False  # see graph/lowering/linear_attention.py
    own_kernels: bool = False  # see graph/lowering/kernels
    with_past: bool = False  # see graph/lowering/past_attention.py


@dataclass(frozen=True)
class Span:
    """How far back a layer attends: within a sliding `window`, within a `chunk`, or (both 0) all the way."""

    window: int = 0
    chunk: int = 0

    def input_name(self, part: str) -> str:
        """The body input for one part of this span's attention blocks; see runtime/blocks.py."""
        return f"blocks/{self.window}/{self.chunk}/{part}"


@dataclass(frozen=True)
class EmbeddingTable:
    """An embedding matrix [vocabulary, width] that stays in the weights file.

    The body input `input_name` takes the embeddings of the ids in one batch, [distinct ids, width], and
    the input EMBEDDING_INDEX says where each id is among those: embedding = table[index[id]].
    """

    input_name: str
    offset: int  # in bytes
    width: int
    dtype: str  # as NumPy names it


@dataclass(frozen=True)
class PastTensor:
    """The keys or the values of one layer: float32 [rows, heads, tokens, size]."""

    name: str
    heads: int
    size: int

    @property
    def input_name(self) -> str:
        return f"past/{self.name}"

    @property
    def output_name(self) -> str:
        """For those of the batch's own tokens."""
        return f"new/{self.name}"


@dataclass(frozen=True)
class BodySignature:
    """What a body needs beside its batch, and what it gives back."""

    block_spans: list[Span] = field(default_factory=list)  # it takes attention blocks for each of these
    embedding_tables: list[EmbeddingTable] = field(default_factory=list)
    scored_only: bool = False  # it gives hidden states for the scored positions, and not for every position
    widest_product: int = 1  # the most numbers that a product with a weight takes or gives for one token
    has_own_softmax: bool = False  # its attention is not marked, and may hold scores [rows, heads, width, width]
    has_own_attention_kernel: bool = False  # somebody else's, which may hold such scores too
    bounded_heads: int = 0  # if it takes QUERY_BLOCKS, the most heads that a layer has
    own_kernels: bool = False  # it or its head has some
    past: list[PastTensor] = field(default_factory=list)
    heads_on_past: int = 0  # the most heads whose scores for a row's past it holds at once
    has_causal_kernel: bool = False  # a row of one text takes another kernel than a packed one does
    has_fp16_logits: bool = False  # the output projection multiplies two fp16 factors
    masks_lose_the_kernel: bool = False  # its attention is fused only while each row holds one text
    shares_head_weight: bool = False  # it also reads the output projection's matrix, as a tied embedding table does
