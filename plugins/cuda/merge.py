"""The variants of AttentionMerge. They differ only in block size, and give the same bits."""

from collections.abc import Iterator, Sequence

from trt_attn.errors import RequirementError
from trt_attn.ops import AttentionMerge
from trt_attn.ops.contract import Spec
from trt_attn.plugins.cuda.variant import Launch, Shapes, Target, Variant, define, static


def variants(op: AttentionMerge, inputs: Sequence[Spec], target: Target) -> Iterator[Variant]:
    heads, head_dim = static(op, "head count", inputs[0].shape[2]), static(op, "head size", inputs[0].shape[3])
    if head_dim % 8:
        raise RequirementError(f"AttentionMerge on CUDA has no kernel for head size {head_dim}; use a multiple of 8.")
    count = len(inputs) // 2
    each_partial = "#define EACH_PARTIAL(F) " + ", ".join(f"F({index})" for index in range(count))
    for threads in (128, 256):
        definitions = define(
            {"Out": op.out_dtype},
            {"HAS_LSE": bool(op.partial)},
            kPartials=count,
            kHeads=heads,
            kHeadDim=head_dim,
            kThreads=threads,
        )
        name = f"merge{count}_{op.out_dtype}_h{heads}d{head_dim}{'_partial' * op.partial}_t{threads}"
        yield Variant(
            name, "attention_merge.cu", target.arch, f"{each_partial}\n{definitions}", threads, 0, _launch, "merge"
        )


def _launch(shapes: Shapes) -> Launch:
    batch, queries = shapes[0][0], shapes[0][1]
    return Launch(queries * batch, (queries,))
