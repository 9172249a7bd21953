"""Exports one of diffusers' transformer classes, and judges the loaded bundle by the model itself, in fp32."""

import copy
import inspect
from dataclasses import dataclass, field

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import trt_attn
from tests.transformer_classes.images import IMAGES
from tests.transformer_classes.videos import VIDEOS
from trt_attn.formats.bundle import GRAPHS, Bundle

CASES = dict(sorted((IMAGES | VIDEOS).items()))
NOT_IMAGE_OR_VIDEO = {
    "AceStepTransformer1DModel": "audio",
    "LongCatAudioDiTTransformer": "audio",
    "MiniMaxMusic3RVQDepthDecoder": "audio",
    "MiniMaxMusic3Transformer1DModel": "audio",
    "PriorTransformer": "embeddings",
    "RFD4ProteinaTransformer": "proteins",
    "StableAudio3DiTModel": "audio",
    "StableAudioDiTModel": "audio",
    "T5FilmDecoder": "audio",
}

# The batch, frames, rows, columns and the prompt's tokens
EXAMPLES = ((2, 3, 4, 6, 7), (3, 4, 8, 4, 9))
SINGLE_EXAMPLE = (1, 3, 4, 6, 7)
UNSEEN = ((4, 5, 2, 10, 13), (1, 6, 6, 2, 5))
LIMIT = 1e-4  # of the relative L2 error of any output


@dataclass
class Result:
    form: str = "refused"  # or "one graph", or "runs of blocks"
    refusal: str = ""  # of the export, or of a call at an unseen size
    error: float = 0.0  # the largest, over all the calls that were not refused
    attention: int = 0  # the calls that are fused
    attention_left: int = 0  # in standard ONNX, or in PyTorch
    norm_rope: int = 0
    norm_rope_left: list[str] = field(default_factory=list)  # the reasons
    other_calls: int = 0  # that differ from the examples in one argument
    unnamed: list[str] = field(default_factory=list)  # the arguments of those whose refusal did not name them

    @property
    def is_wrong(self):
        return not self.error <= LIMIT

    @property
    def matches(self):
        return not (self.refusal or self.is_wrong)


def judge(name, folder):
    """Any exception is a fault, since a refusal is a `TrtAttnError`, and is part of the result."""
    case, result = CASES[name], Result()
    model = case.model(name)
    first, *more = map(case.call, (*EXAMPLES, *[SINGLE_EXAMPLE] * case.single_differs))
    try:
        trt_attn.export(case.model(name), first, folder, more_examples=more)
        loaded = trt_attn.load(folder)
    except trt_attn.TrtAttnError as error:
        return Result(refusal=str(error))
    _count_ops(folder, result)

    for sizes in (EXAMPLES[0], *UNSEEN):
        expected = _outputs(model, case.call(sizes))
        try:
            with _CountAttention() as in_pytorch:
                result.error = max(result.error, _error(_outputs(loaded, case.call(sizes)), expected))
        except trt_attn.TrtAttnError as error:
            result.refusal = result.refusal or f"At {sizes}: {error}"
        if sizes is EXAMPLES[0]:
            result.attention_left += in_pytorch.calls

    for argument, call in _other_calls(model, case.call(EXAMPLES[0])):
        try:
            expected = _outputs(model, call)
        except Exception:  # The model itself does not take that call.
            continue
        result.other_calls += 1
        try:
            result.error = max(result.error, _error(_outputs(loaded, call), expected))
        except trt_attn.TrtAttnError as error:
            result.unnamed += [] if argument in str(error) else [argument]
    return result


def _count_ops(folder, result):
    """Over all the bundle's graphs. A softmax that feeds a product is attention that the model wrote out itself."""
    for bundle in map(Bundle.open, (folder, *sorted(folder.glob(f"{GRAPHS}/*")))):
        fusion, route = bundle.manifest.fusion, bundle.manifest.source.route
        result.form = "runs of blocks" if route and route.blocks else "one graph"
        result.attention += fusion["FlashAttention"]
        result.norm_rope += fusion["FusedQKNormRope"]
        result.norm_rope_left += fusion.get("norm_rope_left", {}).values()
        nodes = bundle.load_model().graph.all_nodes()
        written_out = sum(node.op_type == "Softmax" and _feeds_a_product(node) for node in nodes)
        result.attention_left += max(written_out, len(fusion["left"]))


def _feeds_a_product(node):
    return any(
        reader.op_type in ("MatMul", "Einsum") or (reader.op_type in ("Cast", "Where") and _feeds_a_product(reader))
        for reader in node.successors()
    )


class _CountAttention(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += func.__name__ in ("scaled_dot_product_attention", "multi_head_attention_forward", "softmax")
        return func(*args, **kwargs or {})


def _other_calls(model, call):
    """Each flag and number changed, each mask left out or changed, and a mask for each parameter that had none."""
    parameters = inspect.signature(model.forward).parameters
    defaults = {name: item.default for name, item in parameters.items() if item.default is not item.empty}
    batch, _, rows, columns, text = EXAMPLES[0]
    for name, value in (defaults | call).items():
        others = []
        if isinstance(value, bool):
            others = [not value]
        elif isinstance(value, int | float):
            others = [value + 1]
        elif "mask" in name and value is None:
            lengths = (text, rows * columns, text + rows * columns)
            others = [(torch.arange(length) % 3 > 0).repeat(batch, 1) for length in lengths]
        elif "mask" in name:
            others = [None, value.flip(0), value.float() if value.dtype == torch.bool else value.bool()]
        for other in others:
            yield name, call | {name: other}


def _outputs(model, call):
    with torch.no_grad():
        result = model(**copy.deepcopy(call))
    return [x for x in tree_leaves(dict(result) if isinstance(result, dict) else result) if isinstance(x, torch.Tensor)]


def _error(actual, expected):
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return torch.inf
    pairs = [(x.double(), right.double()) for x, right in zip(actual, expected, strict=True)]
    errors = torch.stack([(x - right).norm() / right.norm().clamp(min=1e-30) for x, right in pairs])
    return errors.nan_to_num(torch.inf).max().item()
