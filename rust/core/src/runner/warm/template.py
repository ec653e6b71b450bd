"""The template: it imports the preloaded modules, and then forks once for each task.

The runner gives this text to `python -`. It must run on Python 3.9, with no runward installed.
`template.rs` is the other side of its messages, and `docs/design/warm-starts.md` has the reasons.

Each page that a task touches is copied for it. So whatever can be done before the fork is.
"""

# ruff: noqa: E402
import sys

BLANK_MAIN = {name: value for name, value in globals().items() if name.startswith("__")}
BLANK_MAIN["__doc__"] = None
BLANK_MAIN.pop("__file__", None)
BLANK_MAIN.pop("__cached__", None)
LOADED_AT_START = set(sys.modules)
# `python -` has put the directory first on the path, unless a flag has kept it out.
HAS_FIRST_PATH = sys.path[:1] == [""]
if HAS_FIRST_PATH:
    del sys.path[0]

import _io
import _signal
import _socket
import _weakref
import atexit
import builtins
import gc
import io
import os

#: A pipe with one byte for each fork, and a socket for all other messages.
FORKS, MESSAGES = 3, 4
RUNNER, TEMPLATE = os.getppid(), os.getpid()
PR_SET_PDEATHSIG, SYS_LANDLOCK_RESTRICT_SELF = 1, 446
CLONE_VM, CLONE_VFORK = 0x100, 0x4000
PY_FILE_INPUT = 257
OPENSSL_INIT_NO_ATEXIT = 0x80000
HAS_CONTEXTS_ON = ("x86_64", "aarch64")
FILE_TYPES = (
    _io.FileIO,
    _io.BufferedReader,
    _io.BufferedWriter,
    _io.BufferedRandom,
    _io.TextIOWrapper,
)
MODULES = sys.modules
Module = type(sys)


def tell(*fields: str) -> None:
    os.write(MESSAGES, os.fsencode("\0".join(fields)))


def give_up(kind: str, reason: str, *more: str) -> None:
    reason = reason[:1000].replace("\0", " ")
    tell(kind, os.fsdecode(reason.encode(errors="replace")), *more)
    os._exit(1)


os.set_inheritable(FORKS, False)
os.set_inheritable(MESSAGES, False)
if sys.version_info < (3, 9) or sys.implementation.name != "cpython":
    give_up("unfit", "its Python is not CPython 3.9 or newer")
try:
    import ctypes
except ImportError:
    give_up("unfit", "its Python was built without ctypes")

# A `PyDLL` keeps the GIL during a call, and raises the exception that the call has set.
C = ctypes.PyDLL(None)
Pointer = ctypes.c_void_p


def bind(name: str, result: object, *arguments: object) -> object:
    function = getattr(C, name)
    function.restype, function.argtypes = result, arguments
    return function


prctl = bind("prctl", ctypes.c_int, ctypes.c_int, ctypes.c_ulong)
syscall = bind("syscall", ctypes.c_long, ctypes.c_long, ctypes.c_long, ctypes.c_long)
fopen = bind("fopen", Pointer, ctypes.c_char_p, ctypes.c_char_p)
c_exit = bind("exit", None, ctypes.c_int)
run_file = bind(
    "PyRun_FileExFlags", ctypes.py_object,
    Pointer, ctypes.c_char_p, ctypes.c_int, ctypes.py_object, ctypes.py_object, ctypes.c_int,
    Pointer,
)  # fmt: skip
C_STDIN = Pointer.in_dll(C, "stdin")


# Importing

#: The modules whose shared random generator an import has given a seed. A task must get that seed.
SEEDED = {}
#: Each such module's functions that seed that generator, save its state, and restore it.
GENERATORS = {
    "random": ("seed", "getstate", "setstate"),
    "numpy.random": ("seed", "get_state", "set_state"),
    "torch": ("manual_seed", "get_rng_state", "set_rng_state"),
}
#: The names of the variables that the imports have used. `*` means that they have listed all.
USED = set()
#: The files of the task's directory that the imports have opened or looked for.
OWN_FILES = set()


class Watched:
    """Stands in for a function during the imports. `watch` gets the function and its arguments."""

    original = None

    def __init__(self, original: object, watch: object) -> None:
        self.original, self._watch = original, watch

    def __call__(self, /, *arguments: object, **keywords: object) -> object:
        return self._watch(self.original, *arguments, **keywords)

    def __getattr__(self, name: str) -> object:
        return getattr(self.original, name)


class WatchedArguments(list):
    """Stands in for `sys.argv` during the imports, when it has no task's arguments yet."""

    original = sys.argv
    was_read = False

    def _read(self) -> list:
        self.was_read = True
        return self.copy()

    def __getitem__(self, place: object) -> object:
        return self.copy()[0] if place == 0 else self._read()[place]

    def __iter__(self) -> object:
        return iter(self._read())

    def __contains__(self, word: object) -> bool:
        return word in self._read()

    def __len__(self) -> int:
        return len(self._read())

    def __bool__(self) -> bool:
        return True


def watch(owner: object, name: str, watcher: object) -> None:
    setattr(owner, name, Watched(getattr(owner, name), watcher))


def stop_watching() -> None:
    """It looks in every module, since `from sys import argv` has copied a stand-in."""
    for module in list(MODULES.values()):
        if issubclass(type(module), Module):
            # `vars` would make a lazy module load.
            namespace = object.__getattribute__(module, "__dict__")
            for name, value in list(namespace.items()):
                if type(value) in (Watched, WatchedArguments):
                    namespace[name] = value.original


def watch_generator(name: str) -> None:
    """An import may set a seed for its own use, and then put back the state that it found."""
    unseeded_states = []

    def note(is_seeded: bool) -> None:
        SEEDED.pop(name, None)
        if is_seeded:
            SEEDED[name] = None

    def seeding(seed: object, /, *arguments: object, **keywords: object) -> object:
        note(any(value is not None for value in (*arguments, *keywords.values())))
        return seed(*arguments, **keywords)

    def saving(save: object, /, *arguments: object, **keywords: object) -> object:
        state = save(*arguments, **keywords)
        if name not in SEEDED:
            unseeded_states.append(state)
        return state

    def restoring(restore: object, /, *arguments: object, **keywords: object) -> object:
        given = (*arguments, *keywords.values())
        note(not any(state is value for state in unseeded_states for value in given))
        return restore(*arguments, **keywords)

    for function, watcher in zip(GENERATORS[name], (seeding, saving, restoring)):  # noqa: B905
        watch(MODULES[name], function, watcher)


def spare_openssl(name: str) -> None:
    """At exit OpenSSL would free all its tables, which makes each task copy hundreds of pages."""
    spec = MODULES["_frozen_importlib_external"].PathFinder.find_spec(name)
    try:
        library = ctypes.CDLL(spec and spec.origin)
        library.OPENSSL_init_crypto(ctypes.c_uint64(OPENSSL_INIT_NO_ATEXIT), None)
    except (OSError, AttributeError):
        # This Python has no OpenSSL, or does not show its functions.
        pass


def watch_imports() -> None:
    awaited = dict(GENERATORS)

    def importing(plain: object, /, name: str, *arguments: object, **keywords: object) -> object:
        if name in ("_hashlib", "_ssl") and name not in MODULES:
            spare_openssl(name)
        imported = plain(name, *arguments, **keywords)
        for module, functions in list(awaited.items()):
            namespace = getattr(MODULES.get(module), "__dict__", ())
            if all(function in namespace for function in functions) and awaited.pop(module, None):
                watch_generator(module)
        return imported

    watch(builtins, "__import__", importing)


def watch_files() -> None:
    """An import may read its settings from the directory, and the next task may have others."""
    inside = os.getcwd() + "/"

    def using(function: object, /, *arguments: object, **keywords: object) -> object:
        if arguments and isinstance(arguments[0], (str, bytes, os.PathLike)):
            path = os.fsdecode(arguments[0])
            is_own = path.startswith(inside) and "-packages/" not in path
            # Code with no file has a name such as `<string>`, which tracebacks look for.
            if is_own or (path and not path.startswith(("/", "<"))):
                OWN_FILES.add(path)
        return function(*arguments, **keywords)

    for owner, name in (builtins, "open"), (io, "open"), (os.path, "exists"), (os.path, "isfile"):
        watch(owner, name, using)


def watch_variables() -> dict:
    """Returns the methods of `os.environ` that it has replaced."""
    kind = type(os.environ)
    originals = {name: getattr(kind, name) for name in ("__getitem__", "__setitem__", "__iter__")}

    def noting(method: object) -> object:
        def noted(environ: object, name: object = None, *value: object) -> object:
            if method is originals["__iter__"]:
                USED.add("*")
                return method(environ)
            if isinstance(name, (str, bytes)):
                USED.add(os.fsdecode(name))
            return method(environ, name, *value)

        return noted

    for name, method in originals.items():
        setattr(kind, name, noting(method))
    return originals


def preload(names: list, directory: str) -> None:
    """Imports the modules, and notes what they use that differs from task to task."""
    # It comes last, so that one task's `numpy.py` is not what all the others get.
    is_added = bool(directory) and directory not in sys.path
    if is_added:
        sys.path.append(directory)
    began_in = os.getcwd()
    arguments = sys.argv = WatchedArguments(sys.argv)
    environ_methods = watch_variables()
    watch_files()
    watch_imports()

    for name in names:
        try:
            __import__(name)
        except BaseException as error:
            if not arguments.was_read:
                reason = f"cannot import {name}: {describe(error)} (in {sys.executable})"
                give_up("failed", reason, "=".join(USED))
        if os.getpid() != TEMPLATE:
            os._exit(0)
        if arguments.was_read:
            give_up("unfit", f"the import of {name} reads sys.argv")
        if os.getcwd() != began_in:
            give_up("unfit", f"the import of {name} changes the directory")

    stop_watching()
    for name, method in environ_methods.items():
        setattr(type(os.environ), name, method)
    if is_added and directory in sys.path:
        sys.path.remove(directory)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def sort_modules(directory: str) -> tuple:
    """The names that a task's own file would shadow, and whether any module is from `directory`."""
    names, has_local = [], False
    for name, module in list(MODULES.items()):
        if "." in name or name in LOADED_AT_START or not isinstance(module, Module):
            continue
        spec = vars(module).get("__spec__")
        if spec is None or spec.origin in ("built-in", "frozen"):
            continue
        places = spec.submodule_search_locations or [spec.origin or ""]
        if directory and any(os.path.realpath(os.path.dirname(it)) == directory for it in places):
            has_local = True
        else:
            names.append(name)
    return names, has_local


def find_obstacle() -> str:
    """What the imports have left that a fork would lose, or that tasks would have in common."""
    if _signal.getsignal(_signal.SIGCHLD) != _signal.SIG_DFL:
        return "the imports changed the handling of SIGCHLD"

    # Libraries such as OpenBLAS end their threads when the process first forks.
    child = os.fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)

    if has_other_threads():
        return "the imports left a thread running"
    is_monitored = hasattr(sys, "monitoring") and any(map(sys.monitoring.get_tool, range(6)))
    if sys.gettrace() or sys.getprofile() or is_monitored:
        return "a tracer was started with the interpreter"
    if any(_signal.getitimer(timer)[0] for timer in range(3)):
        return "the imports left a timer running"
    for number in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{number}"
        if int(number) > MESSAGES and os.path.lexists(link):
            target = os.readlink(link)
            if target not in ("/dev/null", "/dev/random", "/dev/urandom"):
                return f"the imports left {target} open"
    with open("/proc/self/maps", "rb") as maps:
        if any(line.split()[1] in (b"rw-s", b"rwxs") for line in maps):
            return "the imports left memory that all tasks would share"
    return ""


def has_other_threads() -> bool:
    """A thread that has been joined can stay listed for a moment."""
    import time

    for _ in range(50):
        if len(os.listdir("/proc/self/task")) == 1:
            return False
        time.sleep(0.002)
    return True


def rehearse() -> None:
    """Python sets many things up on their first use, which every task would otherwise pay for."""
    near, far = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    near.send(b"%4d" % os.getsid(0))
    os.fsdecode(bytes(memoryview(far.recvmsg(4, 64)[0]).cast("i"))).split("\0")
    near.close()
    far.close()

    exec(compile_command("def rehearsal(): return [each for each in ()]"), {})
    has_work_left(_weakref.ref(sys))
    shows_resource_warnings()


def forget_changeable_finders() -> None:
    """A relative entry of the path differs by task, and an earlier task may make a missing one."""
    standard_archive = "/python{}{}.zip".format(*sys.version_info)
    for entry, finder in list(sys.path_importer_cache.items()):
        is_missing = finder is None and not str(entry).endswith(standard_archive)
        if is_missing or not os.path.isabs(entry):
            del sys.path_importer_cache[entry]


def flush_everything() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if hasattr(stream, "flush") and not getattr(stream, "closed", False):
            stream.flush()
    C.fflush(None)
    # This very text has been read to its end.
    C.clearerr(C_STDIN)


# Forking


class Context(ctypes.Structure):
    """glibc's `ucontext_t`, which begins like this on x86-64 and on AArch64."""

    _fields_ = (
        ("flags", ctypes.c_ulong),
        ("link", Pointer),
        ("stack", Pointer),
        ("stack_flags", ctypes.c_int),
        ("stack_bytes", ctypes.c_size_t),
        ("rest", ctypes.c_char * 8192),
    )


def fork_by_two_copies() -> bool:
    """Returns true in a grandchild that leads a new session. Its parent exits at once."""
    between = os.fork()
    if between:
        os.waitpid(between, 0)
        return False
    try:
        if os.fork():
            os._exit(0)
    except OSError:
        os.kill(TEMPLATE, _signal.SIGKILL)
        os._exit(1)
    os.setsid()
    return True


def make_fork_by_one_copy() -> object:
    """Like `fork_by_two_copies`, except that the process between borrows our memory.

    That process calls libc's `daemon`, which is a real `fork` whose parent exits. It cannot run
    Python or use our stack, so two contexts make the calls. Both then lead back to `resume`.
    """
    resume, cloning, forking = Context(), Context(), Context()
    stacks = [ctypes.create_string_buffer(size) for size in (1 << 14, 1 << 14, 1 << 18)]

    def top_of(stack: object) -> Pointer:
        return Pointer((ctypes.addressof(stack) + len(stack)) & ~15)

    def plan(context: Context, stack: object, function: object, *arguments: object) -> tuple:
        C.getcontext(ctypes.byref(context))
        context.link = ctypes.addressof(resume)
        context.stack, context.stack_bytes = ctypes.addressof(stack), len(stack)
        return (ctypes.byref(context), function, len(arguments), *arguments)

    flags = ctypes.c_long(CLONE_VM | CLONE_VFORK | _signal.SIGCHLD)
    keep = ctypes.c_long(1)
    to_fork = plan(forking, stacks[2], C.daemon, keep, keep)
    to_clone = plan(cloning, stacks[0], C.clone, C.setcontext, top_of(stacks[1]), flags, to_fork[0])
    switch = (ctypes.byref(resume), to_clone[0])
    make, swap = bind("makecontext", None), bind("swapcontext", None)
    before = bind("PyOS_BeforeFork", None)
    in_parent, in_child = bind("PyOS_AfterFork_Parent", None), bind("PyOS_AfterFork_Child", None)
    make.argtypes = swap.argtypes = None

    def fork(_held: list = stacks) -> bool:
        make(*to_fork)
        make(*to_clone)
        before()
        swap(*switch)

        pid = os.getpid()
        if pid == TEMPLATE:
            in_parent()
            # With no process to spare there is no child, and the error ends the template.
            os.wait()
            return False
        if os.getsid(0) != pid:
            # The fork has failed, and the process between is running on the template's stack.
            os.kill(TEMPLATE, _signal.SIGKILL)
            os._exit(1)
        in_child()
        return True

    return fork


def get_ready() -> object:
    """Does the imports, and returns the function that forks."""
    _, _, directory, *names = sys.argv
    directory = directory if HAS_FIRST_PATH else ""
    tell("importing")
    preload(names, directory)
    if obstacle := find_obstacle():
        give_up("unfit", obstacle)

    rehearse()
    shadowable, has_local = sort_modules(directory)
    is_glibc = hasattr(C, "gnu_get_libc_version")
    has_contexts = is_glibc and os.uname().machine in HAS_CONTEXTS_ON
    fork = make_fork_by_one_copy() if has_contexts else fork_by_two_copies
    if "random" in SEEDED:
        # Python seeds it anew in a fork, so its state has to be put back there.
        SEEDED["random"] = MODULES["random"].getstate()
    flush_everything()
    os.chdir("/")
    forget_changeable_finders()
    # Whatever comes after it in `sys.modules` is the task's.
    MODULES["__main__"] = MODULES.pop("__main__")
    if "tempfile" in MODULES:
        MODULES["tempfile"].tempdir = None
    gc.collect()
    gc.freeze()
    if is_glibc:
        C.malloc_trim(0)

    shadowable = shadowable if HAS_FIRST_PATH else []
    ties = ("m" if has_local else "") + ("f" if OWN_FILES else "")
    tell("ready", ties, "/".join(shadowable), "=".join(USED))
    return fork


def serve(fork: object) -> None:
    """Returns in each task's process. The template itself never reads a task's request."""
    while os.read(FORKS, 1):
        if fork():
            return
    os._exit(0)


# Starting a task


def take_request(socket: object) -> tuple:
    """Makes this process the task's, and returns its kind, its command and `sys.argv`."""
    _, [(_, _, packed)], _, _ = socket.recvmsg(1, 64)
    request, *given = memoryview(packed).cast("i")
    fields = os.fsdecode(os.pread(request, os.lseek(request, 0, 2), 0)).split("\0")
    os.close(request)
    kind, directory, first_path, skipped, count = fields[:5]
    command, variables = fields[5 : 5 + int(count)], fields[5 + int(count) :]

    for standard, source in enumerate(given[:3]):
        os.dup2(source, standard)
    if len(given) > 3 and syscall(SYS_LANDLOCK_RESTRICT_SELF, given[3], 0) != 0:
        raise OSError("it could not be kept apart from its template")
    for source in given:
        os.close(source)
    os.chdir(directory)
    for entry in variables:
        name, _, value = entry.partition("=")
        os.environ[name] = value

    if HAS_FIRST_PATH:
        sys.path.insert(0, first_path)
    if sys.version_info >= (3, 10):  # noqa: UP036
        sys.orig_argv[1:] = command[1:]
    return kind, command[int(skipped) :]


def renew_modules(main: object) -> None:
    """Gives preloaded modules what they would have had in a new process."""
    if "random" in SEEDED:
        MODULES["random"].setstate(SEEDED["random"])
    if "numpy.random" in MODULES and "numpy.random" not in SEEDED:
        MODULES["numpy.random"].seed()
    if "torch" in MODULES and "torch" not in SEEDED:
        MODULES["torch"].default_generator.seed()
    if "multiprocessing" in MODULES:
        MODULES["__mp_main__"] = main
        process = MODULES["multiprocessing.process"]
        process.ORIGINAL_DIR = os.getcwd()
        process.current_process().authkey = os.urandom(32)


def plan_script(namespace: dict, name: str) -> tuple:
    path = name if name.startswith("/") else f"{os.getcwd()}/{name}"
    if not path.endswith(".py"):
        with open(path, "rb") as script:
            content = script.read()
        if (content[2:4] == b"\r\n" and b"\0" in content) or b"PK\5\6" in content:
            raise OSError("its script is an archive or a compiled file")
    encoded = os.fsencode(path)
    stream = fopen(encoded, b"rbe")
    if not stream:
        raise OSError("its script cannot be read")

    loader = MODULES["_frozen_importlib_external"].SourceFileLoader("__main__", path)
    namespace.update(__loader__=loader, __file__=path, __cached__=None)
    return run_file, (stream, encoded, PY_FILE_INPUT, namespace, namespace, 1, None)


def compile_command(text: str) -> object:
    if sys.version_info >= (3, 14):
        from textwrap import dedent

        text = dedent(text) if text[:1].isspace() else text
    # Python 3.9 obeys a command's `coding` comment, as it would a file's.
    source = text + "\n" if sys.version_info >= (3, 10) else (text + "\n").encode()
    code = compile(source, "<string>", "exec", dont_inherit=True)
    if sys.version_info >= (3, 13):
        import linecache

        # Tracebacks show the lines of a command from this version on.
        is_by_code = hasattr(linecache, "_interactive_cache")
        linecache._register_code(code if is_by_code else "<string>", text + "\n", "<string>")
    return code


def plan_task(socket: object) -> tuple:
    """Returns the function that runs the task, and its arguments."""
    kind, words = take_request(socket)
    main = MODULES["__main__"] = Module("__main__")
    namespace = vars(main)
    namespace.update(BLANK_MAIN)
    if "__annotations__" in namespace:
        namespace["__annotations__"] = {}
    renew_modules(main)

    if kind == "script":
        sys.argv[:] = words
        return plan_script(namespace, words[0])
    if kind == "stdin":
        sys.argv[:] = words or [""]
        namespace.update(__file__="<stdin>", __cached__=None)
        return run_file, (C_STDIN, b"<stdin>", PY_FILE_INPUT, namespace, namespace, 0, None)

    # `-c` and `-m` may be joined to their argument, and to flags before them.
    _, _, argument = words[0].partition(kind)
    argument, *rest = [argument, *words[1:]] if argument else words[1:]
    sys.argv[:] = [f"-{kind}", *rest]
    if kind == "c":
        return None, (argument, namespace)

    import runpy

    if "." in argument and not hasattr(MODULES.get(argument), "__path__"):
        # runpy warns of a module that has been imported already.
        MODULES.pop(argument, None)
    return runpy._run_module_as_main, (argument,)


def begin_task(socket: object) -> tuple:
    """Nothing of the task runs until the runner has been sent its pid."""
    try:
        planned = plan_task(socket)
        while os.getppid() != RUNNER:
            if not os.path.exists(f"/proc/{RUNNER}"):
                os._exit(1)
            os.sched_yield()
        prctl(PR_SET_PDEATHSIG, _signal.SIGKILL)
        socket.send(b"started\0%d" % os.getpid())
    except BaseException as error:
        try:
            give_up("unfit", getattr(error, "strerror", None) or str(error))
        finally:
            os._exit(1)
    socket.close()
    os.close(FORKS)

    # This file's frame stays beneath the task's, and must not count against its recursion.
    if sys.version_info < (3, 12):
        for _ in range(2 if planned[0] in (None, run_file) else 1):
            leave_recursion()
    else:
        sys.setrecursionlimit(sys.getrecursionlimit() + 1)
    return planned


# Ending a task


def flush_quietly() -> None:
    for name in ("stderr", "stdout"):
        try:  # noqa: SIM105
            getattr(sys, name).flush()
        except BaseException:
            pass


def status_of_exit(error: SystemExit) -> int:
    if error.code is None or isinstance(error.code, int):
        code = error.code or 0
        return code & 0xFF if -(1 << 63) <= code < 1 << 63 else 0xFF
    try:  # noqa: SIM105
        print(error.code, file=sys.stderr or sys.__stderr__)
    except BaseException:
        pass
    return 1


def without_own_frames(error: BaseException) -> BaseException:
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return error.with_traceback(trace)


def report(error: BaseException) -> int:
    """Does what the interpreter does with an uncaught exception. Returns the exit status."""
    if isinstance(error, SystemExit):
        return status_of_exit(error)

    details = (type(error), without_own_frames(error), error.__traceback__)
    sys.last_type, sys.last_value, sys.last_traceback = details
    if sys.version_info >= (3, 12):
        sys.last_exc = error
    try:
        sys.excepthook(*details)
    except SystemExit as exiting:
        return status_of_exit(exiting)
    except BaseException as failure:
        print("Error in sys.excepthook:", file=sys.stderr)
        sys.__excepthook__(type(failure), without_own_frames(failure), failure.__traceback__)
        print("\nOriginal exception was:", file=sys.stderr)
        sys.__excepthook__(*details)
    return -_signal.SIGINT if type(error) is KeyboardInterrupt else 1


def has_work_left(found: object) -> bool:
    """For an object that has `__del__`: whether calling it could have any effect."""
    if type(found) in (_io.StringIO, _io.BytesIO):
        return False
    if type(found) in FILE_TYPES:
        try:
            return not found.closed
        except ValueError:
            return False
    return getattr(found, "gi_frame", found) is not None


def release_what_the_task_made(preloaded: int, sentinel: list) -> bool:
    """Drops the task's modules. Returns false if some object of the task still needs finalising."""
    names = [name for name, _ in zip(reversed(MODULES), range(len(MODULES) - preloaded))]  # noqa: B905
    dropped = {}
    for name in ["__main__", *reversed(names)]:
        if isinstance(MODULES.get(name), Module):
            dropped[name] = _weakref.ref(MODULES[name])
            MODULES[name] = None
    if "__mp_main__" in MODULES:
        MODULES["__mp_main__"] = None
    for name in ("last_exc", "last_type", "last_value", "last_traceback"):
        vars(sys).pop(name, None)
    gc.collect()

    # All that was preloaded is frozen, so these are the task's, unless it has frozen them too.
    survivors = gc.get_objects()
    kinds = {kind for kind in set(map(type, survivors)) if hasattr(kind, "__del__")}
    is_done = id(sentinel) in map(id, survivors) and not (
        kinds and any(has_work_left(found) for found in survivors if type(found) in kinds)
    )
    if not is_done:
        MODULES.update((name, module()) for name, module in dropped.items())
    return is_done


def shows_resource_warnings() -> bool:
    """Such a warning names the running frame, which would be one of this file's."""
    filters = getattr(MODULES.get("warnings"), "filters", ())
    return any(rule[0] != "ignore" and issubclass(ResourceWarning, rule[2]) for rule in filters)


def try_quick_exit(status: int, preloaded: int, sentinel: list) -> None:
    """The interpreter's own ending, except that it leaves the preloaded modules as they are."""
    streams = sys.stdout, sys.stderr
    if streams != STREAMS or shows_resource_warnings():
        return
    if "threading" in MODULES:
        MODULES["threading"]._shutdown()
    atexit._run_exitfuncs()
    # A daemon thread must not see its modules go, and only the interpreter can hold it.
    if len(sys._current_frames()) > 1:
        return

    sys.stdout.flush()
    sys.stderr.flush()
    if release_what_the_task_made(preloaded, sentinel):
        sys.stdout.flush()
        sys.stderr.flush()
        if status < 0:
            C.fflush(None)
            _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
            os.kill(os.getpid(), _signal.SIGINT)
        c_exit(status if status >= 0 else 128 - status)


def end_task(status: int, preloaded: int, sentinel: list) -> None:
    try:  # noqa: SIM105
        try_quick_exit(status, preloaded, sentinel)
    except BaseException:
        # The interpreter meets the same trouble, and has its own words and status for it.
        pass

    gc.unfreeze()
    if status < 0:
        # The interpreter ends itself by SIGINT after this exception, which has been printed.
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt
    sys.exit(status)


leave_recursion = bind("Py_LeaveRecursiveCall", None)
OWN_MODULE = MODULES["__main__"]
SOCKET = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, MESSAGES)
# It stays referenced, since freeing it in a task would copy its pages.
FORK = get_ready()
serve(FORK)

PRELOADED, SENTINEL, STREAMS = len(MODULES), [], (sys.stdout, sys.stderr)
function, arguments = begin_task(SOCKET)
is_file, uncaught = function is run_file, None
try:
    if function is None:
        exec(compile_command(arguments[0]), arguments[1])
    else:
        function(*arguments)
except BaseException as error:
    uncaught = error

if is_file:
    flush_quietly()
exit_status = 0 if uncaught is None else report(uncaught)
if is_file and not isinstance(uncaught, SystemExit):
    arguments[3].pop("__file__", None)
    arguments[3].pop("__cached__", None)
del arguments, uncaught
end_task(exit_status, PRELOADED, SENTINEL)
