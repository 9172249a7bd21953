"""What the cases of diffusers' transformer classes are made of: a tiny model, and its pipeline's call at any size."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

import diffusers
import torch

TEXT, POOLED, HEAD, WIDTH = 24, 20, 32, 64
AXES = (8, 12, 12)

# Each class takes the entries that its constructor has, unless its case says otherwise.
_TINY = {
    name: value
    for value, names in [
        (2, "num_layers n_layers num_hidden_layers depth num_single_layers num_single_dit_layers num_mmdit_layers"),
        (2, "num_visual_blocks num_attention_heads num_heads n_heads num_cross_attention_heads"),
        (1, "num_refiner_layers n_refiner_layers num_text_blocks num_audio_blocks"),
        (4, "in_channels out_channels in_visual_dim out_visual_dim norm_num_groups"),
        (HEAD, "attention_head_dim head_dim cross_attention_head_dim"),
        (WIDTH, "hidden_size dim model_dim cross_attention_dim caption_projection_dim"),
        (48, "ffn_dim ff_dim intermediate_size ffn_hidden_size time_embed_dim time_dim"),
        (TEXT, "joint_attention_dim text_embed_dim text_dim caption_channels cap_feat_dim context_in_dim in_text_dim"),
        (POOLED, "pooled_projection_dim in_text_dim2"),
        (AXES, "axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim_list rope_dim"),
    ]
    for name in names.split()
}


def installed_classes():
    """The names of the models that diffusers keeps among its transformers."""
    models = {name: getattr(diffusers.models, name) for name in dir(diffusers.models)}
    return sorted(
        name
        for name, model in models.items()
        if inspect.isclass(model) and issubclass(model, diffusers.ModelMixin) and ".transformers." in model.__module__
    )


class Inputs:
    """Makes the tensors of one call. The values follow from the sizes, and `rows` and `columns` count tokens."""

    def __init__(self, batch, frames, rows, columns, text):
        self.batch, self.frames, self.rows, self.columns, self.text = batch, frames, rows, columns, text
        self.area, self.volume = rows * columns, frames * rows * columns
        self.generator = torch.Generator().manual_seed(batch + 10 * text)

    def noise(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def each(self, *shape):
        """Noise of that shape for each sample."""
        return self.noise(self.batch, *shape)

    def integers(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.generator)

    def image(self, channels=4, patch=2):
        return self.each(channels, patch * self.rows, patch * self.columns)

    def video(self, channels=4, patch=2, frames=None):
        return self.each(channels, frames or self.frames, patch * self.rows, patch * self.columns)

    def time(self, scale=1000.0):
        return scale * torch.rand(self.batch, generator=self.generator)

    def lengths(self):
        """The first prompt fills its row, and each later one is shorter."""
        return self.text - torch.arange(self.batch)

    def mask(self, dtype=torch.int64):
        return (torch.arange(self.text) < self.lengths()[:, None]).to(dtype)

    def positions(self, frames=1):
        """The frame, row and column of each token."""
        return torch.cartesian_prod(*map(torch.arange, (frames, self.rows, self.columns)))

    def call(self, hidden_states, scale=1000.0, **others):
        """The arguments that most classes share. `scale` is the timestep's."""
        usual = {"encoder_hidden_states": self.each(self.text, TEXT), "timestep": self.time(scale)}
        return {"hidden_states": hidden_states, **usual, **others}


@dataclass
class Case:
    make_call: Callable[[Inputs], dict]
    settings: dict
    single_differs: bool = False  # A batch of 1 is another kind of call, so the export needs an example of it.

    def model(self, name):
        """With weights that make every layer count: none is zero, and no norm's is 1."""
        kind = getattr(diffusers.models, name)
        parameters = inspect.signature(kind.__init__).parameters
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = kind(**{key: value for key, value in _TINY.items() if key in parameters} | self.settings)
            for key, weight in model.eval().requires_grad_(False).named_parameters():
                if weight.ndim > 1:
                    weight.normal_(std=weight[0].numel() ** -0.5)
                else:
                    weight.normal_(mean=0 if key.endswith("bias") else 1, std=0.2)
        return model

    def call(self, sizes):
        return self.make_call(Inputs(*sizes)) | {"return_dict": False}


def case(make_call, single_differs=False, **settings):
    return Case(make_call, settings, single_differs)
