"""What the blocking classes and those of asyncio have in common."""

import asyncio
import dataclasses
import functools
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, Self, TypeVar, Unpack, cast

from ._cluster import Cluster, Session
from ._filters import Filter
from ._keeper import log
from ._locks import Lease, LockOptions, Terms, acquire
from ._options import Options, ReadOptions
from ._reads import Read
from ._runtime import run
from ._settings import Key, Settings, check_seconds, listed, to_bytes
from ._templates import Template
from ._writes import Namespace, Update
from .errors import LockLost

F = TypeVar("F", bound=Callable[..., Any])
Id = TypeVar("Id")
T = TypeVar("T")


async def called(function: Callable[..., T], *args: Any) -> T:
    """For the blocking classes."""
    result = function(*args)
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(
            "a plain function gave a coroutine; use ringkeep.asyncio, or put the decorator right on the `async def`"
        )
    return result


@asynccontextmanager
async def holding(session: Session, terms: Terms) -> AsyncIterator[Lease]:
    """Holds a lock around part of a task. Its loss cancels that part, and raises `LockLost`."""
    lease, loop = await acquire(session, terms), asyncio.get_running_loop()
    limit, is_inside = asyncio.timeout(None), True

    def interrupt() -> None:
        if is_inside:
            limit.reschedule(0)

    try:
        async with limit:
            lease.on_lost(lambda: loop.call_soon_threadsafe(interrupt))
            try:
                yield lease
            finally:
                is_inside = False
    except BaseException as error:
        if not (limit.expired() and isinstance(error, TimeoutError)):
            with suppress(LockLost):
                await lease.release(session)
            raise
    await lease.release(session)


class Entries(Generic[T]):
    """The `with` blocks that are inside one lock object. A generator may leave its own from elsewhere."""

    def __init__(self) -> None:
        self._all: list[tuple[object, T]] = []
        self._changing = threading.Lock()

    def add(self, owner: object, entry: T) -> None:
        with self._changing:
            self._all.append((owner, entry))

    def take(self, owner: object) -> T:
        with self._changing:
            own = [at for at, (other, _) in enumerate(self._all) if other == owner]
            return self._all.pop(own[-1] if own else 0)[1]


class BaseClient:
    def __init__(self, endpoints: str | Iterable[str], **settings: Unpack[Settings]) -> None:
        """It connects at its first use."""
        self._cluster = Cluster(endpoints, settings)

    def locked(self, name: str, **options: Unpack[LockOptions]) -> Callable[[F], F]:
        """Runs a plain or async function under the lock that a template names.

        If the function has a keyword-only parameter `token`, that gets the fencing token.
        """

        def decorate(function: F) -> F:
            template, cluster = Template(name, function), self._cluster
            token = inspect.signature(function).parameters.get("token")
            wants_token = token is not None and token.kind is token.KEYWORD_ONLY

            def terms_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Terms:
                return Terms.of(template.render(args, with_token(kwargs, 0))[0], (), **options)

            def with_token(kwargs: dict[str, Any], token: int) -> dict[str, Any]:
                return {"token": token, **kwargs} if wants_token else kwargs

            def blocking(*args: Any, **kwargs: Any) -> Any:
                lease = run(acquire(cluster.blocking, terms_of(args, kwargs)))
                try:
                    result = run(called(lambda: function(*args, **with_token(kwargs, lease.token))))
                except BaseException:
                    with suppress(LockLost):
                        run(lease.release(cluster.blocking))
                    raise
                run(lease.release(cluster.blocking))
                return result

            async def awaiting(*args: Any, **kwargs: Any) -> Any:
                async with holding(cluster.in_loop(), terms_of(args, kwargs)) as lease:
                    return await function(*args, **with_token(kwargs, lease.token))

            wrapper = awaiting if inspect.iscoroutinefunction(function) else blocking
            return cast(F, functools.wraps(function)(wrapper))

        return decorate


class BaseFilter:
    def __init__(self, cluster: Cluster, name: Key) -> None:
        self._cluster, self._filter = cluster, Filter(cluster.namespace, to_bytes(name))


class BaseCache:
    def __init__(
        self,
        cluster: Cluster,
        namespace: str | None,
        bloom_filter: BaseFilter | None,
        repeat_after: float,
        options: ReadOptions,
    ) -> None:
        check_seconds("repeat_after", repeat_after)
        name = namespace or (
            "cache" if cluster.namespace == "default" else f"{cluster.namespace}.cache"
        )
        self._cluster, self._options = cluster, Options().replace(options)
        self._namespace: Namespace = cluster.caches.setdefault(name, Namespace(name))
        self._namespace.repeat_after = max(self._namespace.repeat_after, repeat_after)
        if bloom_filter:
            if bloom_filter._cluster is not cluster:
                raise ValueError("make the cache and its Bloom filter from one client")
            self._namespace.filters.add(bloom_filter._filter)
            self._options = dataclasses.replace(self._options, _filter=bloom_filter._filter)

    @property
    def namespace(self) -> str:
        return self._namespace.name

    def with_options(self, **options: Unpack[ReadOptions]) -> Self:
        """A cache that differs in these. Tags add up."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), _options=self._options.replace(options))
        return clone

    def cached(self, key: str, **options: Unpack[ReadOptions]) -> Callable[[F], F]:
        """Caches what a plain or async function returns. The key and the tags are templates."""
        tag_texts = [to_bytes(tag).decode() for tag in listed("tags", options.pop("tags", ()))]
        cache = self.with_options(**options)

        def decorate(function: F) -> F:
            template, tags = Template(key, function), [Template(tag, function) for tag in tag_texts]

            async def read(session: Session, load: Callable[[], Awaitable[Any]], *call: Any) -> Any:
                text, is_unique = template.render(*call)
                if not is_unique:
                    log.warning(
                        "other arguments could give the key %r, so it is not cached; see {name!r}",
                        text,
                    )
                    return await load()
                own: ReadOptions = {"tags": [tag.render(*call)[0] for tag in tags]} if tags else {}
                return await cache._get_or_load(session, text, load, own)

            def blocking(*args: Any, **kwargs: Any) -> Any:
                load = functools.partial(called, functools.partial(function, *args, **kwargs))
                return run(read(self._cluster.blocking, load, args, kwargs))

            async def awaiting(*args: Any, **kwargs: Any) -> Any:
                return await read(
                    self._cluster.in_loop(), lambda: function(*args, **kwargs), args, kwargs
                )

            wrapper = awaiting if inspect.iscoroutinefunction(function) else blocking
            return cast(F, functools.wraps(function)(wrapper))

        return decorate

    async def _get_or_load(
        self, session: Session, key: Key, loader: Callable[[], Awaitable[Any]], options: ReadOptions
    ) -> Any:
        name = to_bytes(key)

        async def load(_: list[bytes]) -> dict[bytes, Any]:
            return {name: await loader()}

        return (
            await Read(session, self._namespace, self._options.replace(options), load).run([name])
        ).get(name)

    async def _get_or_load_many(
        self,
        session: Session,
        ids: Iterable[Id],
        key_of: Callable[[Id], Key],
        loader: Callable[[list[Id]], Awaitable[Mapping[Id, Any]]],
        options: ReadOptions,
    ) -> dict[Id, Any]:
        keys = {one: to_bytes(key_of(one)) for one in listed("ids", ids)}
        by_key = {key: one for one, key in keys.items()}

        async def load(missing: list[bytes]) -> dict[bytes, Any]:
            rows = await loader([by_key[key] for key in missing])
            return {key: rows.get(by_key[key]) for key in missing}

        found = await Read(session, self._namespace, self._options.replace(options), load).run(
            list(by_key)
        )
        return {one: found[key] for one, key in keys.items() if key in found}

    async def _set(self, session: Session, key: Key, value: Any, options: ReadOptions) -> None:
        update = Update(self._namespace, [key], self._options.replace(options))
        await update.begin(session)
        await update.end(session, value)


class BaseGuard:
    """A lock that is held."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease

    @property
    def token(self) -> int:
        """The fencing token, which is above that of every earlier grant of the lock."""
        return self._lease.token

    @property
    def is_held(self) -> bool:
        """Once false, it stays so."""
        return self._lease.is_held()

    @property
    def lost(self) -> threading.Event:
        """It is set before anyone else is granted the lock, if this process is running."""
        return self._lease.lost

    def on_lost(self, callback: Callable[[], object]) -> None:
        """It is called on another thread, or at once if the lock is lost already."""
        self._lease.on_lost(callback)
