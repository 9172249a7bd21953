"""Makes an engine refuse inputs whose lengths disagree, whoever runs it.

TensorRT already checks that dimensions of one name are equal. ONNX has no way to say that one is the sum of two others,
and no assertion op, so that check is added to the parsed network.
"""

from typing import Any

_MESSAGE = "tokens must equal text_tokens + image_tokens. Give {} an entry for each text and image token."


def tie_token_axes(trt: Any, network: Any) -> None:
    """Assert `tokens == text_tokens + image_tokens`, if the network's inputs have dimensions of all three names.

    Without the check, a short `cos` or mask passes, and a kernel reads whatever follows it in the buffer. TensorRT
    evaluates the assertion on the host, when the input shapes change.
    """
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    axes: dict[str, list[tuple[Any, int]]] = {"text_tokens": [], "image_tokens": [], "tokens": []}
    for tensor in inputs:
        for axis in range(len(tensor.shape)):
            if (name := tensor.get_dimension_name(axis)) in axes:
                axes[name].append((tensor, axis))
    if not all(axes.values()):
        return

    def length(tensor: Any, axis: int) -> Any:
        return network.add_slice(network.add_shape(tensor).get_output(0), [axis], [1], [1]).get_output(0)

    text, image, joint = (length(*places[0]) for places in axes.values())
    total = network.add_elementwise(text, image, trt.ElementWiseOperation.SUM).get_output(0)
    equal = network.add_elementwise(total, joint, trt.ElementWiseOperation.EQUAL).get_output(0)
    network.add_assertion(equal, _MESSAGE.format(" and ".join(tensor.name for tensor, _ in axes["tokens"])))
