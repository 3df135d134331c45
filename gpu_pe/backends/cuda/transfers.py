"""Copies between the host and the device, through pinned memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import cupy
import cupyx
import numpy as np

from gpu_pe.arrays import Array, DeviceArray, is_on_device
from gpu_pe.errors import BackendError
from gpu_pe.threads import get_thread_count, split_range

# On an H100, 8 threads with chunks of 4 MiB come within 10% of the pinned copy rate.
UPLOAD_THREADS, UPLOAD_CHUNK_BYTES = 8, 4 << 20


def to_device(array: Any, dtype: Any = None) -> Array:
    """A CuPy array on the current device. A large host array is converted during the upload."""
    if is_on_device(array):
        if array.device.id != cupy.cuda.get_device_id():
            raise BackendError(
                f"the array is on GPU {array.device.id}, which is not the current device; "
                f"call inside `with cupy.cuda.Device({array.device.id}):`"
            )
        return cupy.asarray(array, dtype)
    array = np.asarray(array)
    dtype = np.dtype(array.dtype if dtype is None else dtype).newbyteorder("=")
    if array.nbytes <= 2 * UPLOAD_CHUNK_BYTES:
        return cupy.asarray(np.asarray(array, dtype, order="C"))
    out = cupy.empty(array.shape, dtype)
    upload_array(array, out)
    return out


class Uploader:
    """Threads that pack chunks into pinned buffers, while earlier buffers are copied."""

    def __enter__(self) -> "Uploader":
        thread_count = min(UPLOAD_THREADS, get_thread_count())
        self._threads = ThreadPoolExecutor(thread_count, "gpu_pe upload")
        self._streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2 * thread_count)]
        # A stream with the pinned buffer that it last sent. The longest idle is used next.
        self._slots: SimpleQueue[tuple[Any, np.ndarray]] = SimpleQueue()
        for stream in self._streams:
            self._slots.put((stream, np.empty(0, np.uint8)))
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        for stream in self._streams:
            stream.synchronize()

    def start(self, host: np.ndarray, out: Array) -> Callable[[], Array]:
        """Begin to fill a C-contiguous array, once the kernels queued so far are done with it.

        The function returned makes later kernels wait for the copy, and gives the array.
        """
        released = cupy.cuda.get_current_stream().record()
        chunks = split_range(len(host), UPLOAD_CHUNK_BYTES * len(host) // max(1, out.nbytes))
        futures = [
            self._threads.submit(self._upload_chunk, host[rows], out[rows], released)
            for rows in chunks
        ]

        def wait_for_upload() -> Array:
            for future in futures:
                cupy.cuda.get_current_stream().wait_event(future.result())
            return out

        return wait_for_upload

    def _upload_chunk(self, host: np.ndarray, out: DeviceArray, released: Any) -> Any:
        stream, buffer = self._slots.get()
        try:
            with out.device:
                stream.synchronize()
                if buffer.size < out.nbytes:
                    buffer = cupyx.empty_pinned(max(out.nbytes, UPLOAD_CHUNK_BYTES), np.uint8)
                packed = buffer[: out.nbytes].view(out.dtype).reshape(out.shape)
                packed[...] = host
                stream.wait_event(released)
                out.set(packed, stream)
                return stream.record()
        finally:
            self._slots.put((stream, buffer))


def upload_array(host: np.ndarray, out: Array) -> None:
    """Fill a C-contiguous device array."""
    with Uploader() as uploader:
        uploader.start(host, out)()


def start_download(array: Array) -> Callable[[], np.ndarray]:
    """Queue a copy to the host, and return the function that waits for it."""
    host = cupyx.empty_pinned(array.shape, array.dtype)
    cupy.ascontiguousarray(array).get(out=host, blocking=False)
    copied = cupy.cuda.get_current_stream().record()

    def wait_for_download() -> np.ndarray:
        copied.synchronize()
        return host

    return wait_for_download


def stream_panels(
    panels: Iterator[Array], size: int, dtype: np.dtype
) -> Generator[Array, None, None]:
    """Each panel, of at most ``size`` entries, in ``dtype``. It is valid until the next.

    The next panel is queued before this one is awaited, so the link never idles between them.
    """
    buffers: deque[Array] = deque()
    queued: deque[Callable[[], Array]] = deque()
    with Uploader() as uploader:
        for panel in panels:
            if is_on_device(panel):
                yield cupy.ascontiguousarray(to_device(panel, dtype))
                continue
            buffers.append(buffers.popleft() if len(buffers) == 2 else cupy.empty(size, dtype))
            queued.append(uploader.start(panel, buffers[-1][: panel.size].reshape(panel.shape)))
            if len(queued) == 2:
                yield queued.popleft()()
        for wait_for_upload in queued:
            yield wait_for_upload()
