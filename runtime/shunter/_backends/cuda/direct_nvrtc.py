"""NVRTC without CuPy's binding, which takes a newer one if another library has loaded that. The names are CuPy's."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p


class DirectNvrtc:
    class NVRTCError(RuntimeError):
        pass

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.nvrtcGetErrorString.restype = c_char_p

    def getVersion(self) -> tuple[int, int]:
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        return major.value, minor.value

    def getSupportedArchs(self) -> tuple[int, ...]:
        count = c_int()
        self._call("GetNumSupportedArchs", byref(count))
        archs = (c_int * count.value)()
        self._call("GetSupportedArchs", archs)
        return tuple(archs)

    def createProgram(self, source: str, name: str, headers: tuple[()], include_names: tuple[()]) -> c_void_p:
        program = c_void_p()
        self._call("CreateProgram", byref(program), source.encode(), name.encode(), 0, None, None)
        return program

    def compileProgram(self, program: c_void_p, options: Sequence[str]) -> None:
        self._call("CompileProgram", program, len(options), (c_char_p * len(options))(*map(str.encode, options)))

    def getCUBIN(self, program: c_void_p) -> bytes:
        return self._output("CUBIN", program)

    def getPTX(self, program: c_void_p) -> bytes:
        return self._output("PTX", program).rstrip(b"\0")

    def getProgramLog(self, program: c_void_p) -> str:
        return self._output("ProgramLog", program).rstrip(b"\0").decode(errors="replace")

    def destroyProgram(self, program: c_void_p) -> None:
        self._call("DestroyProgram", byref(program))

    def _output(self, name: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"Get{name}Size", program, byref(size))
        output = ctypes.create_string_buffer(size.value)
        self._call(f"Get{name}", program, output)
        return output.raw

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise self.NVRTCError(self._library.nvrtcGetErrorString(status).decode())
