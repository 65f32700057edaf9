"""Makes a 256 x 256 picture in two steps with the full-size random Canter in int8. It must fit in 6 GB.

python -m benchmarks.canter_memory
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

LIMIT_BYTES = 6e9
ARGUMENTS = "image random:canter cat --quantize int8 --width 256 --height 256 --steps 2 --seed 0"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        file, start = Path(folder) / "out.png", time.perf_counter()
        subprocess.run([sys.executable, "-m", "jaxq", *ARGUMENTS.split(), "-o", str(file)], check=True)
        seconds = time.perf_counter() - start
        with Image.open(file) as picture:
            size, colours = picture.size, len(picture.getcolors(256**2) or ())
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{size[0]} x {size[1]} pixels of {colours:,} colours; peak resident memory {peak / 1e9:.2f} GB")
    print(f"{seconds:.0f} s with loading and compiling, {usage.ru_utime + usage.ru_stime:.0f} s of CPU time")
    if size != (256, 256) or colours == 1 or peak >= LIMIT_BYTES:
        sys.exit(f"missed: the target is a 256 x 256 picture in under {LIMIT_BYTES / 1e9:.0f} GB")


if __name__ == "__main__":
    main()
