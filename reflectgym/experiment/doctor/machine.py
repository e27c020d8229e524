"""The checks that need no model: the libraries, the device and its arithmetic."""

import platform
import shutil
from collections.abc import Iterator
from importlib import metadata

import psutil
import torch
from packaging.requirements import Requirement

from reflectgym.experiment.doctor.findings import Finding
from reflectgym.inference.models import find_device
from reflectgym.inference.settings import InferenceSettings

SHOWN = ("torch", "transformers", "trl", "peft", "vllm")
LARGEST_ERROR = {"float32": 1e-5, "bfloat16": 1e-2}  # of a matrix product, relative to its norm


def check_versions(engine: str) -> Iterator[Finding]:
    """Compare each installed library with the range that reflectgym asks for."""
    extra = "vllm" * (engine == "vllm")
    shown, wrong = [f"Python {platform.python_version()}"], []
    for wanted in map(Requirement, metadata.requires("reflectgym") or ()):
        if wanted.marker and not wanted.marker.evaluate({"extra": extra}):
            continue
        found = next((one.version for one in metadata.distributions(name=wanted.name)), None)
        if found is None or not wanted.specifier.contains(found, prereleases=True):
            wrong.append(
                f"{wanted.name} is {found or 'missing'}, and must be {wanted.specifier or 'installed'}"
            )
        elif wanted.name in SHOWN:
            shown.append(f"{wanted.name} {found}")
    yield Finding("Versions", ", ".join(dict.fromkeys(shown)))
    if wrong:
        remedy = f'In the checkout: pip install -c constraints.txt -e "{".[vllm]" if extra else "."}"'
        yield Finding("Versions", "; ".join(wrong), "problem", remedy)


def check_device(settings: InferenceSettings) -> Iterator[Finding]:
    """Name the device, and notice a GPU that torch can't use."""
    if shutil.which("nvidia-smi") and not torch.cuda.is_available():
        cause = (
            f"torch's CUDA {torch.version.cuda} sees none" if torch.version.cuda else "torch is a CPU build"
        )
        remedy = "To use a GPU, install a torch that suits the driver, and look at CUDA_VISIBLE_DEVICES."
        yield Finding("Device", f"NVIDIA's driver is installed, but {cause}", "warning", remedy)
    device = find_device(settings.device)
    name = f"{device.type}, {torch.get_num_threads()} threads"
    if device.type == "cuda":
        name = f"{torch.cuda.get_device_name(device)} (of {torch.cuda.device_count()} in sight)"
    yield Finding("Device", f"{name}, {total_memory(device) / 1e9:.0f} GB")


def check_precision(settings: InferenceSettings) -> Iterator[Finding]:
    """Multiply two matrices on the device, and compare with double precision."""
    device, dtype = find_device(settings.device), getattr(torch, settings.dtype)
    matrix = torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    exact, there = matrix.double() @ matrix.double(), matrix.to(device)
    error = (((there @ there).cpu().double() - exact).norm() / exact.norm()).item()
    text = f"{settings.dtype}, with an error of {error:.0e} in a matrix product"
    if not error <= LARGEST_ERROR[settings.dtype]:
        yield Finding("Precision", text, "problem", "Turn TF32 off, or mend the driver.")
    elif dtype == torch.bfloat16 and not _has_bfloat16(device):
        yield Finding("Precision", f"{text}. The device emulates it", "warning", "Set policy.dtype=float32.")
    else:
        yield Finding("Precision", text)


def total_memory(device: torch.device) -> int:
    """The device's memory, in bytes."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(has for name, has in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
