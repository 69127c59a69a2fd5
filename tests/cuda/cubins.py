"""The real NVRTC, and reading what it makes."""

import importlib.util
import struct

from shunter._backends.interface import DeviceError
from tests.drivers import missing


def real_compiler():
    if not importlib.util.find_spec("cupy"):
        missing("cuda", "CuPy")
    from shunter._backends.cuda import compiler

    for what, check in (("NVRTC", compiler.check_compiler), ("mma.h", compiler.check_mma_headers)):
        try:
            check("sm_75")
        except (RuntimeError, DeviceError) as error:
            missing("cuda", f"{what} ({error})")
    return compiler


def sections_of(cubin):
    """By name: the size, and the bytes."""
    assert cubin[:4] == b"\x7fELF"
    (table,), (step, count, names_at) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<3H", cubin, 58)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + number * step) for number in range(count)]
    names = cubin[headers[names_at][1] :]
    return {names[name:].partition(b"\0")[0].decode(): (size, cubin[at : at + size]) for name, at, size in headers}


def attributes_of(cubin, section, wanted):
    """Those of one number, as bytes. A record is a format, an attribute and a value, which in format 4 is a length."""
    _, records = sections_of(cubin)[section]
    while records:
        form, attribute, value = struct.unpack_from("<BBH", records)
        length = value if form == 4 else 0
        if attribute == wanted:
            yield records[4 : 4 + length]
        records = records[4 + length :]
