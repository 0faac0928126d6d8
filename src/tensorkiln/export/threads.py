"""Gives the pool POSIX threads, as LLVM IR. Each worker sleeps on a count under a mutex and a condition."""

from __future__ import annotations

from tensorkiln.backends.cpu import runtime
from tensorkiln.backends.cpu.code import Code, Flag, Index, Pointer, equal, typed
from tensorkiln.ir.types import INT64

_OPAQUE_WORDS = 16  # more than any system's pthread_mutex_t or pthread_cond_t
_MUTEX, _CONDITION, _WAKES, _THREAD = 0, _OPAQUE_WORDS, 2 * _OPAQUE_WORDS, 2 * _OPAQUE_WORDS + 1
_LOCK_WORDS = 3 * _OPAQUE_WORDS
_NULL = "ptr null"


def pool_bytes(threads: Index) -> Index:
    """The pool's lines, and then a lock for each thread."""
    return INT64.itemsize * (runtime.FIRST_THREAD + threads * (runtime.LINE_WORDS + _LOCK_WORDS))


def _refuses(code: Code, function: str, *arguments: str) -> Flag:
    return Flag(code, code.value(f"icmp ne i32 {code.call('i32', function, *arguments)}, 0"))


def _wait() -> Code:
    code = Code(["ptr", "i32"], "i32")
    lock = code.parameters[0]
    code.call("i32", "pthread_mutex_lock", typed(lock + _MUTEX))
    for woken in code.repeat():
        code.jump(woken, (lock + _WAKES).load_integer() > 0)
        code.call("i32", "pthread_cond_wait", typed(lock + _CONDITION), typed(lock + _MUTEX))
    (lock + _WAKES).store((lock + _WAKES).load_integer() - 1)
    code.emit(f"ret i32 {code.call('i32', 'pthread_mutex_unlock', typed(lock + _MUTEX))}")
    return code


def _wake() -> Code:
    code = Code(["ptr"])
    [lock] = code.parameters
    code.call("i32", "pthread_mutex_lock", typed(lock + _MUTEX))
    (lock + _WAKES).store((lock + _WAKES).load_integer() + 1)
    code.call("i32", "pthread_mutex_unlock", typed(lock + _MUTEX))
    code.call("i32", "pthread_cond_signal", typed(lock + _CONDITION))
    return code


def _start() -> Code:
    """start_pool(zeroed memory, threads) -> how many threads it has, with the caller's."""
    code = Code(["ptr", "i64"], "i64")
    pool, threads = code.parameters
    code.declarations.add("declare i32 @sched_yield()")
    for field, function in ((runtime.WAIT, "wait_for"), (runtime.WAKE, "wake"), (runtime.YIELD, "sched_yield")):
        (pool + field).store(Pointer(code, f"@{function}"))
    for thread in code.loop(1, threads):
        line, lock = runtime.line_of(pool, thread), runtime.line_of(pool, threads) + thread * _LOCK_WORDS
        for field, content in ((runtime.LOCK, lock), (runtime.POOL, pool), (runtime.NUMBER, thread)):
            (line + field).store(content)
        started, no_mutex, no_condition = code.label(), code.label(), code.label()
        code.jump(no_mutex, _refuses(code, "pthread_mutex_init", typed(lock + _MUTEX), _NULL))
        code.jump(no_condition, _refuses(code, "pthread_cond_init", typed(lock + _CONDITION), _NULL))
        for _ in code.when(
            _refuses(code, "pthread_create", typed(lock + _THREAD), _NULL, "ptr @tensorkiln_worker", typed(line))
        ):
            code.call("i32", "pthread_cond_destroy", typed(lock + _CONDITION))
            code.jump(no_condition)
        code.jump(started)
        code.place(no_condition)
        code.call("i32", "pthread_mutex_destroy", typed(lock + _MUTEX))
        code.place(no_mutex)
        code.leave(thread)
        code.place(started)
    code.leave(threads)
    return code


def _stop() -> Code:
    """stop_pool(pool, what start_pool returned, or 0 if it was not called)."""
    code = Code(["ptr", "i64"])
    pool, threads = code.parameters
    for _ in code.when(equal(threads, 0)):
        code.leave()
    runtime.atomic("xchg", pool + runtime.STOP, 1)
    for thread in code.loop(1, threads):
        lock = (runtime.line_of(pool, thread) + runtime.LOCK).load_pointer(INT64)
        code.call("void", "wake", typed(lock))
        code.call("i32", "pthread_join", typed((lock + _THREAD).load_pointer()), _NULL)
        code.call("i32", "pthread_cond_destroy", typed(lock + _CONDITION))
        code.call("i32", "pthread_mutex_destroy", typed(lock + _MUTEX))
    return code


def functions() -> dict[str, Code]:
    return {"wait_for": _wait(), "wake": _wake(), "start_pool": _start(), "stop_pool": _stop()}
