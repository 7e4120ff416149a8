"""What the user asked for, checked and completed without the model."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from nybble.engine.checks import choice, show, whole_number
from nybble.errors import OptionError
from nybble.loading import check_options
from nybble.machine.sizes import parse_bytes
from nybble.quantize.outputs.awq import AwqOutput
from nybble.quantize.outputs.base import Output
from nybble.quantize.outputs.folder import GROUP_SIZES
from nybble.quantize.outputs.gguf import QUANTS, GgufOutput
from nybble.quantize.outputs.gptq import GptqOutput
from nybble.quantize.quantizer import METHODS
from nybble.quantize.sizing.measuring import N_WINDOWS
from nybble.quantize.source import Source

FORMATS = ("awq", "gptq", "gguf")
_BITS = {f"int{bits}": bits for bits in GptqOutput.bit_widths}
_QUANTS = {
    "gguf": [*QUANTS],
    "gptq": [*_BITS],
    "awq": [f"int{bits}" for bits in AwqOutput.bit_widths],
}
_DEFAULT_WINDOWS = 32
_MAX_WINDOWS = 4096
_STATED_TYPE = re.compile(
    r"(?<![A-Z0-9])(I?Q\d_(?:[01]|K(?:_(?:XL|[SML]))?|X{0,2}S|NL|M)|(?:B?F16|F32)$)(?![A-Z0-9])"
)


@dataclass(frozen=True)
class QuantizeConfig:
    model: str
    output: Path
    method: str
    format: str
    quant: str | None  # None with a size
    group: int | None
    calibration: Path | None
    n_windows: int  # These windows are for calibration, so rtn has none without a size.
    seed: int
    threads: int
    lora: str | None = None
    size: int | None = None  # the most bytes that the file may have

    def new_output(self, source: Source) -> Output:
        assert self.quant is not None
        if self.format == "gguf":
            return GgufOutput(source, self.quant, self.method)
        kind = AwqOutput if self.format == "awq" else GptqOutput
        return kind(source, _BITS[self.quant], self.group)


def read_config(
    model: str,
    output: str,
    *,
    method: str | None = None,
    format: str | None = None,
    quant: str | None = None,
    size: str | None = None,
    group: int | None = None,
    calibration: str | None = None,
    windows: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
    lora: str | None = None,
) -> QuantizeConfig:
    """None is a flag that was not given. Raises OptionError."""
    method = choice("--method", "best" if method is None else method, METHODS)
    if format is None:
        format = _implied_format(method, quant, group) if size is None else "gguf"
    format = choice("--format", format, FORMATS)
    if size is not None and quant is not None:
        raise OptionError("--size chooses the types itself. Leave out either --size or --quant.")
    if size is not None and format != "gguf":
        raise OptionError(
            f"--size mixes types, which only a GGUF file can do. Leave --format {format} out."
        )
    reads_text = method != "rtn" or size is not None
    _refuse_unused(reads_text, format, group, calibration, windows, seed)
    if group is not None and group not in GROUP_SIZES:
        raise OptionError(
            f"--group must be one of {', '.join(map(str, GROUP_SIZES))}, not {group}."
        )
    if windows is None:
        windows = N_WINDOWS if method == "rtn" else _DEFAULT_WINDOWS
    load_options = check_options(threads=threads, lora=lora)
    path = _output_path(output, format)
    if size is None:
        quant = _default_quant(path, format) if quant is None else _choose_quant(quant, format)
    return QuantizeConfig(
        model=model,
        output=path,
        method=method,
        format=format,
        quant=quant,
        group=group,
        calibration=None if calibration is None else Path(os.path.expanduser(calibration)),
        n_windows=whole_number("--windows", windows, 1, _MAX_WINDOWS) if reads_text else 0,
        seed=whole_number("--seed", seed or 0, 0, 2**64 - 1),
        threads=load_options.threads.count,
        lora=lora,
        size=None if size is None else _read_size(size),
    )


def _read_size(text: str) -> int:
    if re.fullmatch(r"\d{1,4}|\d*\.\d+", number := text.strip()):  # No model is so few bytes.
        raise OptionError(f"--size needs a unit, as in {number}GB or {number}MB.")
    return parse_bytes(text, "--size")


def _implied_format(method: str, quant: str | None, group: int | None) -> str:
    if group is None if quant is None else quant.lower() not in _BITS:
        return "gguf"
    return "awq" if method != "gptq" and (quant or "int4").lower() == "int4" else "gptq"


def _default_quant(output: Path, format: str) -> str:
    """A file gets the type that its name states, as in model-Q8_0.gguf."""
    if format != "gguf":
        return "int4"
    *_, stated = "Q4_K_M", *_STATED_TYPE.findall(output.name.upper().removesuffix(".GGUF"))
    return _mix_named(stated, f"The name {output.name}")


def _mix_named(stated: str, origin: str) -> str:
    """As in llama-quantize, Q4_K is short for Q4_K_M."""
    for name in (stated, f"{stated}_M"):
        if name in QUANTS:
            return name
    alike = (
        f" {mix} is mostly of {kind} matrices." for mix, kind in QUANTS.items() if kind == stated
    )
    raise OptionError(
        f"{origin} states the type {stated}, a mix that nybble does not write. Name one of "
        f"{', '.join(QUANTS)}, or give --size.{next(alike, '')}"
    )


def _choose_quant(quant: str, format: str) -> str:
    if format == "gguf" and _STATED_TYPE.fullmatch(quant.upper()):
        return _mix_named(quant.upper(), "--quant")
    for name in _QUANTS[format]:
        if name.lower() == quant.lower():
            return name
    offers = "; ".join(f"{name} takes {', '.join(quants)}" for name, quants in _QUANTS.items())
    raise OptionError(f"--quant {show(quant)} does not fit the {format} format: {offers}.")


def _refuse_unused(
    reads_text: bool,
    format: str,
    group: int | None,
    calibration: str | None,
    windows: int | None,
    seed: int | None,
) -> None:
    if format == "gguf" and group is not None:
        raise OptionError(
            "--group is for awq and gptq folders: GGUF's types have fixed groups. Leave it out."
        )
    for flag, value in (("--calibration", calibration), ("--windows", windows)):
        if not reads_text and value is not None:
            raise OptionError(
                f"--method rtn does not calibrate. Leave {flag} out, or choose another method."
            )
    if calibration is not None and seed is not None:
        raise OptionError(
            "--seed picks the text that the model writes, and with --calibration nothing is "
            "random. Leave it out."
        )


def _output_path(text: str, format: str) -> Path:
    path = Path(os.path.expanduser(text))
    if text == "-" or path.name in ("", ".."):
        raise OptionError(f"-o needs the name of a new file or folder, not {show(text)}.")
    if format != "gguf" and path.suffix.lower() == ".gguf":
        raise OptionError(
            f"The {format} format is a folder, but {path} is named as a GGUF file. Change the "
            "name, or ask for a GGUF type such as --quant Q4_K_M."
        )
    if format == "gguf" and text.endswith(("/", os.sep)):
        raise OptionError(
            f"A GGUF model is one file, but {text} names a folder. Give a file's name, or add "
            "--format awq or gptq."
        )
    if path.suffix.lower() == ".safetensors":
        raise OptionError(
            f"No format is a lone safetensors file, as {path} is named. Name a .gguf file, or a "
            "folder with --format awq or gptq."
        )
    if not os.path.isdir(path.parent):
        raise OptionError(f"There is no folder {path.parent}. Create it, or change the output.")
    return path
