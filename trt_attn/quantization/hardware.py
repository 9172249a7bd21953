"""Which GPUs multiply in each format."""

OLDEST_CAPABILITY = {"fp8": 89, "int8": 80, "nvfp4": 100}


def capability(arch: str) -> int:
    """The architecture's compute capability as a number, such as 90 for sm_90a."""
    return int("".join(filter(str.isdecimal, arch)))


def formats_for(arch: str) -> list[str]:
    return [format for format, oldest in OLDEST_CAPABILITY.items() if capability(arch) >= oldest]
