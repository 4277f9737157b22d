"""Fill a folder with another system's Python and wheels: `python set_up.py windows|arm FOLDER`."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PYTHON = "3.11"
SYSROOT = "python/aarch64-conda-linux-gnu/sysroot"  # Arm's C library, which qemu lays over this machine's files

# Rust's wheels take their random numbers from a library that Wine 8 lacks. This one hands the call on.
BCRYPT_PRIMITIVES = "LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"
# qemu 7 shows this machine's /proc/cpuinfo, on which ONNX Runtime for Arm crashes. Features are not read from there.
ARM_PROCESSOR = "processor\t: {}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: 0xd0c\n\n"


def wine_variables(folder: Path) -> dict[str, str]:
    microsofts_own = "ucrtbase,msvcp140,msvcp140_1,msvcp140_2,vcruntime140,vcruntime140_1=n,b"
    switched_off = "mscoree,mshtml,winemenubuilder.exe="  # Wine would offer to download two, and add to the desktop
    return {
        "WINEPREFIX": str(folder / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": f"{microsofts_own};{switched_off}",
        "LC_ALL": "C.UTF-8",  # for file names. Windows' programs still get the code page 1252.
        "KMP_AFFINITY": "disabled",  # PyTorch's OpenMP would ask for NUMA nodes, which Wine cannot list
    }


def windows(folder: Path) -> None:
    _conda(folder, "win-64")
    # pip picks dependencies for the system that it runs on. It would add CUDA to torch, and leave out colorama.
    torch, *for_export = EXTRAS["export"]
    _pip(folder, ["win_amd64"], "--no-deps", torch)
    others = [*for_export, *EXTRAS["runtime"], *EXTRAS["parquet"], "colorama", "networkx", "setuptools", "sympy"]
    _pip(folder, ["win_amd64"], *PROJECT["dependencies"], *others)
    (exports := folder / "bcryptprimitives.def").write_text(BCRYPT_PRIMITIVES)
    _run("ld", "-m", "i386pep", "--shared", "--entry", "0", exports, "-o", folder / "python" / "bcryptprimitives.dll")
    os.environ.update(wine_variables(folder))
    _run("wine", "winecfg", "-v", "win10")


def arm(folder: Path) -> None:
    _conda(folder, "linux-aarch64", "sysroot_linux-aarch64>=2.28", "libstdcxx")
    tags = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 29))]
    _pip(folder, tags, *PROJECT["dependencies"], *EXTRAS["runtime"])
    (proc := folder / SYSROOT / "proc").mkdir(exist_ok=True)
    (proc / "cpuinfo").write_text("".join(map(ARM_PROCESSOR.format, range(os.cpu_count() or 1))))


def _conda(folder: Path, platform: str, *packages: str) -> None:
    place = ["--platform", platform, "--prefix", folder / "python", "--override-channels", "-c", "conda-forge"]
    _run("micromamba", "create", "--yes", "--quiet", *place, f"python={PYTHON}", *packages)


def _pip(folder: Path, tags: list[str], *packages: str) -> None:
    system = [*(f"--platform={tag}" for tag in tags), "--python-version", PYTHON, "--only-binary", ":all:"]
    options = ["--quiet", "--no-compile", "--no-warn-conflicts", "--upgrade", "-c", ROOT / "constraints.txt"]
    _run(sys.executable, "-m", "pip", "install", *options, *system, "--target", folder / "wheels", *packages)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


if __name__ == "__main__":
    name, destination = sys.argv[1], Path(sys.argv[2]).absolute()
    shutil.rmtree(destination, ignore_errors=True)
    {"windows": windows, "arm": arm}[name](destination)
