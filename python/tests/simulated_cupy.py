"""CuPy's array on the simulated driver. Its current stream is non-blocking, as in `with Stream(True)`."""

from functools import cache

from simulated_cuda import DeviceArray, Stream

_stream = cache(Stream)


class ndarray(DeviceArray):
    stream = property(lambda self: _stream(self.gpu))
    copy = DeviceArray.queue_clone
