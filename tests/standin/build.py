"""Compile the stand-in. The argument is a folder with onnxruntime-gpu in `wheel`, and CUDA's headers in `headers`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("standin.c")
OTHER_NAMES = [
    "cuda/libcuda.so.1",
    "cuda/libcublas.so.13",
    "cuda/libcublasLt.so.13",
    "cuda/libcurand.so.10",
    "cudnn/libcudnn.so.9",  # in a folder of its own, so that a test can leave it out
]


def main(folder):
    (provider,) = folder.glob("wheel/**/libonnxruntime_providers_cuda.so")
    (header,) = folder.glob("headers/**/driver_types.h")
    for metadata in folder.glob("wheel/*.dist-info"):  # or onnxloss would find two ONNX Runtimes
        shutil.rmtree(metadata)

    # Linked calls carry their library's name as a symbol version. cuDNN's are looked up by name at run time.
    linked = subprocess.check_output(["nm", "-D", "--undefined-only", provider], text=True)
    library_of = dict(re.findall(r" U ((?:__)?cu\w+)(?:@(\S+))?", linked))
    looked_up = {name.decode() for name in re.findall(rb"(?<=\0)cudnn[A-Z]\w+(?=\0)", provider.read_bytes())}
    written = set(re.findall(r"^\w[\w *]*?\b((?:__)?cu\w+)\(", SOURCE.read_text(), re.MULTILINE))
    (folder / "rest.c").write_text(empty_bodies((library_of.keys() | looked_up) - written))
    (folder / "versions.map").write_text(version_script(library_of))

    library = folder / "cuda" / "libcudart.so.13"
    for name in OTHER_NAMES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(Path("..", "cuda", library.name))
    flags = ["-shared", "-fPIC", "-O1", f"-I{header.parent}", f"-Wl,--version-script={folder / 'versions.map'}"]
    subprocess.run(["gcc", *flags, SOURCE, folder / "rest.c", "-o", library], check=True)


def empty_bodies(names):
    lines = ["#include <stdlib.h>"]
    for name in sorted(names):
        makes_handle = "Create" in name and not name.startswith("cudaMemPool")
        lines.append(f"int {name}(void **handle) {{ {'*handle = malloc(8); ' if makes_handle else ''}return 0; }}")
    return "\n".join(lines) + "\n"


def version_script(library_of):
    lines = []
    for library in sorted(set(library_of.values()) - {""}):
        names = " ".join(f"{name};" for name in library_of if library_of[name] == library)
        lines.append(f"{library} {{ {names} }};\n")
    return "".join(lines)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
