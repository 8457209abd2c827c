"""Print requirements.lock as constraints that admit another build of torch; see docs/install.md.

The lock describes PyPI's build. Another build has other hashes and CUDA packages, and its index
may end at an older version: CUDA 12 has no build of torch after 2.14.
"""

import re
import sys

BOUNDED_PACKAGES = ("torch", "torchvision")
# torch selects these itself. Some of its versions also limit setuptools.
UNPINNED_PACKAGE_PATTERN = re.compile(r"(cuda|nvidia)-.*|setuptools|triton")
PIN_PATTERN = re.compile(r"(?m)^([\w.-]+)==(\S+)(?:.*\\\n)*.*\n")  # with its continuation lines


def relax_torch_pins(lock_text: str) -> str:
    """Return `lock_text` with torch's pins as upper bounds, and without its CUDA packages."""

    def relax_pin(pin: re.Match[str]) -> str:
        name, version = pin.groups()
        if name in BOUNDED_PACKAGES:
            return f"{name}<={version}\n"
        return "" if UNPINNED_PACKAGE_PATTERN.fullmatch(name) else pin[0]

    return PIN_PATTERN.sub(relax_pin, lock_text)


if __name__ == "__main__":
    sys.stdout.write(relax_torch_pins(sys.stdin.read()))
