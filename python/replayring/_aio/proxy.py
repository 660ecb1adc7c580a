"""Makes the methods of `replayring.aio` from the synchronous ones, with their signatures and docstrings."""

import asyncio
import inspect
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Generator, Iterator
from functools import partial, wraps
from typing import Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, cast

from .._graph.trace import tracing
from .._transport import interrupts
from .._transport.interrupts import CANCEL, FORCE
from .runner import Runner

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Wrapped = TypeVar("_Wrapped")
_Proxy = TypeVar("_Proxy", bound="Proxy[Any]")

_END: Any = object()


class Proxy(Generic[_Wrapped]):
    """Stands for a synchronous object. A public name that is only annotated is that object's attribute."""

    def __init__(self, wrapped: _Wrapped, runner: Runner) -> None:
        self._wrapped, self._runner = wrapped, runner

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in inspect.get_annotations(cls):
            if not name.startswith("_"):
                setattr(cls, name, _attribute(name))

    def __repr__(self) -> str:
        return f"aio.{self._wrapped!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._wrapped, self._runner)


def _attribute(name: str) -> property:
    return property(
        lambda self: getattr(self._wrapped, name), lambda self, value: setattr(self._wrapped, name, value)
    )


class Opening(Coroutine[Any, Any, _Proxy]):
    """A coroutine whose result `async with` and `async for` take with no `await` before it."""

    def __init__(self, coroutine: Coroutine[Any, Any, _Proxy]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, _Proxy]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> _Proxy:
        self._opened = cast(Any, await self._coroutine)
        entered: _Proxy = await self._opened.__aenter__()
        return entered

    async def __aexit__(self, *exception: Any) -> None:
        await self._opened.__aexit__(*exception)

    async def __aiter__(self) -> AsyncIterator[Any]:
        iterator: Any = await self._coroutine
        async for item in iterator:
            yield item


def awaited(
    method: Callable[Concatenate[Any, _P], _T],
    *,
    heeds: int = CANCEL,
    prepare: Callable[..., Callable[[], _T]] | None = None,
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]]:
    """Returns a method that is awaited. In a graph's function, which runs on a worker, it adds its node.

    `prepare` takes the method's arguments and returns its work. It runs even if the call is never awaited.
    """

    @wraps(method)
    def call(self: Proxy[Any], /, *args: Any, **keywords: Any) -> Any:
        if prepare:
            work = prepare(self._wrapped, *args, **keywords)
        else:
            work = partial(getattr(self._wrapped, method.__name__), *args, **keywords)
        return work() if tracing() else _named(self._runner.call(work, heeds), method)

    return call


def opens(
    method: Callable[Concatenate[Any, _P], Any], kind: type[_Proxy]
) -> Callable[Concatenate[Any, _P], Opening[_Proxy]]:
    """Is `awaited` for a method whose result has calls of its own."""

    async def open_(runner: Runner, work: Callable[[], Any]) -> _Proxy:
        return kind(await runner.call(work), runner)

    @wraps(method)
    def call(self: Proxy[Any], /, *args: Any, **keywords: Any) -> Any:
        work = partial(getattr(self._wrapped, method.__name__), *args, **keywords)
        return work() if tracing() else Opening(_named(open_(self._runner, work), method))

    call.__dict__["gives"] = kind
    return call


def makes(
    method: Callable[Concatenate[Any, _P], Any], kind: type[_Proxy]
) -> Callable[Concatenate[Any, _P], _Proxy]:
    """Is `opens` for a method that sends nothing, and so is not awaited."""

    @wraps(method)
    def call(self: Proxy[Any], /, *args: Any, **keywords: Any) -> _Proxy:
        work = partial(getattr(self._wrapped, method.__name__), *args, **keywords)
        return kind(self._runner.call_here(work), self._runner)

    call.__dict__["gives"] = kind
    return call


def plain(method: Callable[Concatenate[Any, _P], _T]) -> Callable[Concatenate[Any, _P], _T]:
    """Returns a method that sends nothing, and is called as it is."""

    @wraps(method)
    def call(self: Proxy[Any], /, *args: Any, **keywords: Any) -> Any:
        return getattr(self._wrapped, method.__name__)(*args, **keywords)

    return call


def _named(coroutine: Any, method: Callable[..., Any]) -> Any:
    coroutine.__qualname__ = method.__qualname__  # for the warning that it was never awaited
    return coroutine


class Closable(Proxy[_Wrapped]):
    """Stands for a context manager."""

    async def __aenter__(self: _Proxy) -> _Proxy:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        wrapped: Any = self._wrapped
        await self._finish(partial(wrapped.__exit__, *exception))

    async def _finish(self, work: Callable[[], object]) -> None:
        """The work goes on even if this is cancelled. A client that is closed has done it already."""
        if not self._runner.is_closed:
            await self._runner.call(work, FORCE)


class Iterating(Closable[Any], Generic[_T]):
    """Stands for an iterator. Once it is dropped, a worker closes that, since closing sends."""

    _item: ClassVar[type[Proxy[Any]] | None] = None  # what stands for each item

    def __init__(self, wrapped: Any, runner: Runner) -> None:
        super().__init__(wrapped, runner)
        self._turn, self._kept = asyncio.Lock(), deque[Any]()
        self._finalizer = weakref.finalize(self, runner.start, partial(_leave, wrapped))
        self._finalizer.atexit = False
        runner.iterators.add(self)

    def __aiter__(self) -> AsyncIterator[_T]:
        return _Loop(partial(self._take, iter(self._wrapped)))

    async def __anext__(self) -> _T:
        return await self._take(self._wrapped)

    async def _take(self, iterator: Iterator[Any]) -> _T:
        async with self._turn:  # coroutines that share it wait here, where a cancel reaches them
            item = _END if self._runner.is_closed else await self._runner.call(partial(self._next, iterator))
        if item is _END:
            raise StopAsyncIteration
        return cast(_T, self._item(item, self._runner) if self._item else item)

    async def __aexit__(self, *exception: Any) -> None:
        self._kept.clear()
        await super().__aexit__(*exception)

    async def close(self) -> None:
        """Stops, as the synchronous iterator's `close` does. It ends an `async for` in any task."""
        self._kept.clear()
        await self._finish(self._wrapped.close)

    aclose = close  # as `contextlib.aclosing` calls it

    def _next(self, iterator: Iterator[Any]) -> Any:
        """An item that a cancelled caller leaves comes next, unless its rows have their own way back."""
        item = self._kept.popleft() if self._kept else next(iterator, _END)
        if not interrupts.has_undo():
            interrupts.if_dropped(partial(self._kept.append, item))
        return item

    def _close_quietly(self) -> None:
        self._kept.clear()
        if self._finalizer.detach():
            _leave(self._wrapped)


class _Loop(AsyncIterator[_T]):
    """What an `async for` holds. Unlike a generator, it lets go at a `break`, and outlives an error."""

    def __init__(self, take: Callable[[], Coroutine[Any, Any, _T]]) -> None:
        self._take = take

    async def __anext__(self) -> _T:
        return await self._take()


def _leave(iterator: Any) -> None:
    iterator.__exit__(asyncio.CancelledError, asyncio.CancelledError(), None)
