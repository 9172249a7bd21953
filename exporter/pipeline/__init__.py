"""Exports a pipeline's other components into the bundle of its transformer."""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from trt_attn.errors import InputError, one_of
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.checkpoint.lora import LoraSpec
from trt_attn.exporter.component import write_component
from trt_attn.exporter.component.streaming import load_weights
from trt_attn.exporter.no_weights import with_values
from trt_attn.exporter.options import Rules, matches, parsed_rules, precision_rules
from trt_attn.exporter.pipeline.calls import Run, in_dtype, is_sliced, is_vae
from trt_attn.exporter.pipeline.outputs import keeping
from trt_attn.exporter.pipeline.probes import Learned
from trt_attn.exporter.pipeline.ranges import write_ranges
from trt_attn.exporter.pipeline.source import CONFIG, SourcePipeline
from trt_attn.families import FixedInputFamily, family_for
from trt_attn.formats import bundle
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.component_index import INDEX, ComponentIndex
from trt_attn.formats.components import FP32_FOR_VIDEO, TRANSFORMER, TRANSFORMERS
from trt_attn.formats.manifest import UNQUANTIZED, Manifest
from trt_attn.formats.module_call import Arguments
from trt_attn.lora.file import LoraFile
from trt_attn.ops import dtypes
from trt_attn.quantization import FORMATS

log = logging.getLogger(__name__)

ALL = "all"
_SECOND = TRANSFORMERS[1]
_LARGEST_HELD = 3 << 30  # bytes

WriteTransformer = Callable[[str, Checkpoint, Path, str], None]  # takes a name, a checkpoint, a folder and a dtype


class PipelineExport:
    """What `--components` asks for. Making one checks the checkpoints and learns the calls, before any long work."""

    def __init__(
        self,
        source: SourcePipeline,
        transformer: Checkpoint,
        names: str | Sequence[str],
        final: Path,
        precision: Rules,
        quantize: Rules,
        learn: Callable[[], Learned],
        second_loras: Sequence[LoraSpec] = (),
    ) -> None:
        """`final` is where the bundle will be. Raises InputError if a component is unknown or cannot be read."""
        self._source, self._learn = source, learn
        self._final = final
        self.names = _chosen(names, self._source.models)
        # Each component's share of --precision and of --quantize.
        self.rules = {
            name: (self._share(name, precision), self._share(name, quantize)) for name in (TRANSFORMER, *self.names)
        }
        self._copied = [file for file in self._source.files.files if file.parts[0] not in self._source.models]
        self._check_destination()
        self._checkpoints = {name: self._source.checkpoint(name) for name in self.names if name != _SECOND}
        for name in self._checkpoints:
            self._check_rules(name)
        for name in [name for name in self._checkpoints if not self._calls(name)]:
            if name in _asked(names) or isinstance(family_for(transformer.config), FixedInputFamily):
                raise self._failure(name, "the pipeline does not call it by default, so its inputs are unknown.")
            log.warning("%s stays in PyTorch, since the pipeline does not call it by default.", name)
            self.names.remove(name)
        if _SECOND in self.names:
            folder = self._source.files.folder / _SECOND
            second = Checkpoint.open(folder, transformer.variant, second_loras, transformer.given_config)
            self._checkpoints[_SECOND] = second
            if files := [path for path, _ in second.loras if LoraFile.open(path).text_encoder_keys]:
                raise InputError(f"{files[0]} also changes a text encoder, which a LoRA for {_SECOND} cannot.")
            if transformer.loras and not second.loras:
                log.warning("%s gets no LoRA. To merge one into it, add --lora %s=FILE.", _SECOND, _SECOND)

    def _share(self, name: str, rules: Rules) -> list[str]:
        """The rules for one component. One that names no component is the transformers', except a floor of fp32."""
        share = []
        for pattern, value in parsed_rules(rules):
            owner, _, layers = (pattern or "").partition(".")
            if owner in self._source.models and owner not in self.names:
                raise InputError(f"{pattern}={value} is for {owner}, which is not exported. Add it to --components.")
            if owner == name:
                share.append(f"{layers}={value}" if layers else value)
            elif pattern is None and (name in TRANSFORMERS or value == "fp32"):
                share.append(value)
            elif name in TRANSFORMERS and owner not in (TRANSFORMER, *self.names):
                share.append(f"{pattern}={value}")
        return share

    def _check_rules(self, name: str) -> None:
        """Refuse a mistake in a component's rules now, and not once the transformer has been written."""
        precision, quantize = self.rules[name]
        model = self._source.model(name, torch.float32)
        paths = [path for path, _ in model.named_modules() if path]
        precision_rules(precision, paths)
        if quantize and is_vae(model):
            raise InputError(f"Cannot quantise {name}: only linear layers can be, and a VAE is made of convolutions.")
        for pattern, format in parsed_rules(quantize):
            one_of("--quantize", format, (*FORMATS, UNQUANTIZED))
            if pattern and not matches(pattern, paths):
                raise InputError(f"--quantize {name}.{pattern}={format} matches no layer. Correct it, or leave it out.")

    def write(self, folder: Path, write_transformer: WriteTransformer, is_dtype_given: bool) -> None:
        """Add the components to `folder`, which has the transformer. Raises InputError that names one which fails."""
        transformer = Bundle.open(folder).manifest
        for name in self.names:
            log.info("Exporting %s (%s).", name, self._source.class_name(name))
            (folder / name).mkdir()
            try:
                if name == _SECOND:
                    write_transformer(name, self._checkpoints[name], folder / name, transformer.options.dtype)
                else:
                    self._write_component(
                        name, folder / name, self._dtype(name, transformer, is_dtype_given), transformer
                    )
            except InputError as error:
                raise self._failure(name, str(error)) from error
        self._write_index(folder)

    def _failure(self, name: str, cause: str) -> InputError:
        others = ",".join(other for other in self.names if other != name)
        option = f"pass --components {others}" if others else "leave out --components"
        return InputError(f"Cannot export {name}: {cause} To keep it in PyTorch, {option}.")

    def _dtype(self, name: str, transformer: Manifest, is_dtype_given: bool) -> torch.dtype:
        """The transformer's, as `from_pretrained` would give it. diffusers' video examples keep two models in fp32."""
        stored = {weight.parts[0].computes_in for weight in self._checkpoints[name].tensors.values()}
        is_sensitive = transformer.makes_video and name in FP32_FOR_VIDEO
        if is_sensitive and stored == {torch.float32} and not is_dtype_given:
            return torch.float32
        return dtypes.TORCH[transformer.options.dtype]

    def _calls(self, name: str) -> dict[str, list[tuple[Run, Arguments]]]:
        """The calls of each submodule that graphs replace. A VAE's encoder that is never called stays in PyTorch."""
        learned = self._learn()
        return {path: calls for path in learned.runs[0].calls[name] if (calls := learned.calls(name, path))}

    def _write_component(self, name: str, folder: Path, dtype: torch.dtype, transformer: Manifest) -> None:
        learned, recorded = self._learn(), self._calls(name)
        precision, quantize = self.rules[name]
        model, checkpoint = self._source.model(name, dtype), self._checkpoints[name]
        transformer.family().make_traceable(model)
        calls = {path: [with_values(in_dtype(call, dtype)) for _, call in made] for path, made in recorded.items()}
        # A small VAE is held in memory, so that its graphs are checked beside it at other sizes.
        if is_held := is_vae(model) and sum(x.nbytes for x in model.parameters()) <= _LARGEST_HELD:
            load_weights(model, checkpoint, checkpoint.tensors)
        runs = [run for run in learned.runs if name in run.results]
        read = {output for run in runs for output in run.outputs_read[name]}
        # The result of a model that gives a single tensor, such as a vocoder, may go straight to the user.
        is_filtered = bool(runs) and not isinstance(runs[0].results[name], torch.Tensor)
        seen = write_component(
            model,
            calls,
            folder,
            keep=keeping(read, runs[0].results[name]) if is_filtered else None,
            weights=None if is_held else checkpoint,
            quantize=quantize,
            precision=precision,
            deterministic=transformer.options.deterministic,
            portable=transformer.options.portable,
            hooked_layer=next((run.hooked[name] for run in runs if name in run.hooked), ""),
        )
        origins = {path: [run for run, _ in made] for path, made in recorded.items()}
        write_ranges(seen, origins, learned, is_sliced(model))

    def _write_index(self, folder: Path) -> None:
        """Also copy the pipeline's index, its parts that have no weights, and each exported model's config.json."""
        files = self._source.files
        for file in (*self._copied, *(Path(name, CONFIG) for name in self.names)):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            if (text := files.text(file)) is None:
                shutil.copyfile(files.folder / file, folder / file)
            else:
                (folder / file).write_bytes(text)
        source, final = files.folder.resolve(), self._final.resolve()
        classes = {name: self._source.class_name(name) for name in self._source.models}
        index = ComponentIndex(
            pipeline=files.class_name,
            source=str(source.relative_to(final) if source.is_relative_to(final) else source),
            variant=files.variant,
            exported={name: classes[name] for name in self.names},
            copied=list(dict.fromkeys(file.parts[0] for file in self._copied)),
            left_out={name: class_name for name, class_name in classes.items() if name not in self.names},
        )
        (folder / INDEX).write_text(index.to_json())

    def _check_destination(self) -> None:
        """Raises InputError if a component would replace something that no export put in the bundle's folder."""
        entries = {*self.names, *(file.parts[0] for file in self._copied), INDEX}
        for name in sorted(entries - {*bundle.component_entries(self._final)}):
            if (path := self._final / name).exists() or path.is_symlink():
                raise InputError(f"{path} is not part of a bundle, and --components needs that name. Move it.")


def split_loras(loras: Sequence[LoraSpec]) -> tuple[list[LoraSpec], list[LoraSpec]]:
    """The LoRAs for the transformer, and those that are given as `transformer_2=FILE`, without that prefix."""
    first, second = list[LoraSpec](), list[LoraSpec]()
    for spec in loras:
        owner, _, file = str(spec[0] if isinstance(spec, tuple) else spec).partition("=")
        if owner == _SECOND and file:
            second.append((file, spec[1]) if isinstance(spec, tuple) else file)
        else:
            first.append(spec)
    return first, second


def check_left_out(transformer: Checkpoint, names: Sequence[str], final: Path, has_second_loras: bool) -> None:
    """Warn of what the bundle in `final` will lack with the components `names`, while the export can be stopped.

    Raises InputError if there is a LoRA for a second transformer that is not among them.
    """
    if has_second_loras and _SECOND not in names:
        raise InputError(f"A --lora is for {_SECOND}, which is not exported. Add it to --components.")
    has_second = transformer.path.name == TRANSFORMER and (transformer.path.with_name(_SECOND) / CONFIG).is_file()
    if has_second and _SECOND not in names:
        log.warning("This pipeline has a second transformer. To export it too, add --components %s.", _SECOND)
    old = [name for name in bundle.component_entries(final) if bundle.is_bundle(final / name)]
    if dropped := [name for name in old if name not in names]:
        log.warning("This export will remove %s from %s, since --components lacks them.", ", ".join(dropped), final)


def _asked(names: str | Sequence[str]) -> set[str]:
    return {name.strip() for text in ([names] if isinstance(names, str) else names) for name in str(text).split(",")}


def _chosen(names: str | Sequence[str], models: Sequence[str]) -> list[str]:
    """The models that `names` asks for, in the pipeline's order. The transformer is exported in any case."""
    asked = _asked(names)
    if unknown := sorted(asked - {ALL, TRANSFORMER, *models}):
        raise InputError(f"This pipeline has no model {unknown[0]!r}. Use {ALL}, or any of: {', '.join(models)}.")
    return [name for name in models if asked & {name, ALL}]
