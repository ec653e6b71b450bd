"""Small programs whose output, exit status and files must not depend on how they were started."""

# ruff: noqa: E501

RECURSE = """
def dive(depth):
    try:
        return dive(depth + 1)
    except RecursionError:
        return depth
print(dive(0))
"""
NOISY = """
class Noisy:
    def __init__(self, name): self.name = name
    def __del__(self, write=__import__("os").write): write(1, self.name.encode() + b" gone\\n")
"""
SHOW_START = """
import os, sys
print(sys.argv, sys.path, getattr(sys, "orig_argv", None), sys.flags, sys.warnoptions)
print(sorted((name, type(value).__name__) for name, value in globals().items()))
print([globals().get(name) for name in ("__name__", "__file__", "__package__", "__doc__")])
print(os.getcwd(), sys.executable, sys.prefix, sys.stdout.write_through, sys.stdout.encoding)
"""
POOL = """
import multiprocessing
def square(n): return n * n
if __name__ == "__main__":
    with multiprocessing.get_context({!r}).Pool(1) as pool:
        print(pool.map(square, range(4)))
"""
LIBC = "import ctypes; c = ctypes.CDLL(None); c.fopen.restype = ctypes.c_void_p\n"

#: Each is run as `python main.py`.
SCRIPTS = {
    "empty": "",
    "start": SHOW_START,
    "environment": """
import os
del os.environ["RUNWARD_SLOT"]
print(sorted(os.environ.items()), os.popen("env | sort").read())
""",
    "process": """
import os, resource, signal, sys
print(os.getsid(0) == os.getpgid(0) == os.getpid(), os.umask(0), os.listdir("/proc/self/fd"))
print([resource.getrlimit(n) for n in range(10)], signal.pthread_sigmask(0, []))
print([str(signal.getsignal(n)) for n in range(1, 32)], sys.stdout.isatty(), sys.stdin.read())
print(open("/proc/self/comm").read(), [os.get_inheritable(n) for n in range(3)])
""",
    "traceback": "def f():\n    1 / 0\nprint('before')\nf()\n",
    "chained": "try:\n    {}[1]\nexcept KeyError as error:\n    raise ValueError('x') from error\n",
    "syntax error": "print('never')\ndef (:\n",
    "indentation error": "if 1:\nx = 1\n",
    "not utf-8": b"print('\xff')\n",
    "latin-1": b"# coding: latin-1\nprint(ascii('\xe9'))\n",
    "marked and crlf": b"\xef\xbb\xbfprint(1)\r\nraise OSError(2, 'x')\r\n",
    "missing module": "import no_such_module",
    "warning": "import warnings; warnings.warn('old', DeprecationWarning); 1 is 1",
    "recursion": RECURSE,
    "exit 3": "import sys; print('a'); sys.exit(3)",
    "exit 256": "raise SystemExit(256)",
    "exit -1": "raise SystemExit(-1)",
    "exit 2**40": "raise SystemExit(2**40 + 9)",
    "exit text": "raise SystemExit('why')",
    "exit none": "exit()",
    "exit at once": "import os; print('lost'); os._exit(4)",
    "hook": "import sys; sys.excepthook = lambda *a: print('hook', a[0], a[2].tb_lineno); 1 / 0",
    "failing hook": "import sys\nsys.excepthook = lambda *a: [][0]\n1 / 0",
    "exiting hook": "import sys; sys.excepthook = lambda *a: sys.exit(7); 1 / 0",
    "interrupt": "import atexit; atexit.register(print, 'bye'); print('a'); raise KeyboardInterrupt",
    "own sigint": "import os, time\nos.kill(os.getpid(), 2); time.sleep(9)",
    "own sigterm": "import os, time; print('lost'); os.kill(os.getpid(), 15); time.sleep(9)",
    "abort": "import os, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()",
    "alarm": """
import signal, time
signal.signal(signal.SIGALRM, lambda *_: exit(5))
signal.setitimer(signal.ITIMER_REAL, 0.01)
time.sleep(9)
""",
    "atexit": """
import atexit, sys
atexit.register(print, "last")
atexit.register(lambda: open("made", "w").write(str(sys.modules["__main__"].value)))
atexit.register(print, "first")
value = 1
sys.exit(2)
""",
    "failing atexit": "import atexit\ndef f(): 1 / 0\natexit.register(f)",
    "thread": """
import atexit, threading, time
atexit.register(print, "atexit")
threading.Thread(target=lambda: (time.sleep(0.05), print("late"))).start()
print(threading.current_thread().name, threading.main_thread().ident == threading.get_ident())
""",
    "daemon thread": """
import threading, time
threading.Thread(target=time.sleep, args=(9,), daemon=True).start()
file = open("made", "w"); file.write("kept")
""",
    "executor": """
import concurrent.futures, time
concurrent.futures.ThreadPoolExecutor().submit(lambda: (time.sleep(0.05), print("late")))
""",
    "asyncio": "import asyncio; print(asyncio.run(asyncio.sleep(0, 5)))",
    "unclosed": "file = open('made', 'w'); file.write('text')",
    "unclosed and failing": "def f():\n    file = open('made', 'w'); file.write('x'); 1 / 0\nf()",
    "unclosed in a loaded module": "import os; os.kept = open('made', 'w'); os.kept.write('text')",
    "unclosed in a preloaded one": "import json; json.kept = open('made', 'w'); json.kept.write('t')",
    "unclosed in its own module": "import helper; helper.kept = open('made', 'w'); helper.kept.write('t')",
    "unclosed archive": "import zipfile as z; a = z.ZipFile('made', 'w'); a.writestr(z.ZipInfo('a'), 'text')",
    "temporary file": "import tempfile; t = tempfile.NamedTemporaryFile(dir='.')",
    "temporary directory": "import tempfile; t = tempfile.TemporaryDirectory(dir='.')",
    "logging": "import logging; logging.basicConfig(filename='made'); logging.error('x')",
    "finalizers": NOISY + "a, b = Noisy('a'), Noisy('b')",
    "finalizer in a cycle": NOISY + "a = Noisy('a'); a.own = a",
    "finalizer in a preloaded module": NOISY + "import json; json.kept = Noisy('a')",
    "finalizer after a freeze": NOISY + "import gc, json; json.kept = Noisy('a'); gc.freeze()",
    "finalizer that prints": "class A:\n    def __del__(self): print('gone', value)\nvalue = 1; a = A()",
    "generator": "def g():\n    try: yield\n    finally: print('closed')\nit = g(); next(it)",
    "c stdout": LIBC + "c.printf(b'from C\\n'); print('from Python')",
    "c file": LIBC + "c.fputs(b'text', ctypes.c_void_p(c.fopen(b'made', b'w')))",
    "c stdout and an interrupt": LIBC + "c.printf(b'from C\\n'); raise KeyboardInterrupt",
    "replaced stdout": "import sys; print('a'); sys.stdout = open('made', 'w'); print('b')",
    "closed stdout": "import sys; print('a'); sys.stdout.close()",
    "broken stdout": "import os; print('a'); os.close(1)",
    "much output": "print('x' * 300_000)",
    "fork": """
import os, sys
if not os.fork():
    print("child"); sys.exit(3)
print(os.wait()[1])
""",
    "subprocess": "import subprocess, sys; subprocess.run([sys.executable, '-c', 'print(1)'])",
    "exec": "import os; os.execvp('sh', ['sh', '-c', 'ls /proc/$$/fd'])",
    "pool by fork": POOL.format("fork"),
    "pool by spawn": POOL.format("spawn"),
    "pickle": "import pickle\nclass A: pass\nprint(type(pickle.loads(pickle.dumps(A()))))",
    "hashes": "import hashlib, ssl; print(hashlib.sha256().hexdigest(), ssl.create_default_context().protocol)",
    "seeded": "import random; random.seed(1); print(random.random())",
    "source": "import inspect\ndef f(): pass\nprint(inspect.getsource(f))",
    "doctest": "'''\n>>> 1\n2\n'''\nimport doctest; doctest.testmod()",
    "argparse": "import argparse; argparse.ArgumentParser().error('no')",
    "own module": "import helper; print(helper.__file__)",
}
HELPERS = {
    "helper.py": "",
    "show.py": SHOW_START,
    "fail.py": "1 / 0",
    "recurse.py": RECURSE,
    "inner/show.py": SHOW_START,
    "package/__init__.py": "",
    "package/__main__.py": SHOW_START,
}
#: The arguments of each, and the fields of its task.
INVOCATIONS = {
    "arguments": (["show.py", "a b", "", "-c", "é", b"\xff"], {}),
    "script elsewhere": (["inner/show.py"], {}),
    "script with a dot": (["./show.py"], {}),
    "command": (["-c", SHOW_START, "a"], {}),
    "joined command": (["-uc" + SHOW_START, "a"], {}),
    "failing command": (["-c", "def f(): 1 / 0\nf()"], {}),
    "command with bad syntax": (["-c", "def (:"], {}),
    "command with an encoding": (["-c", "# coding: latin-1\nprint(ascii('é'))"], {}),
    "recursing command": (["-c", RECURSE], {}),
    "module": (["-m", "show", "a"], {}),
    "package": (["-mpackage"], {}),
    "failing module": (["-m", "fail"], {}),
    "absent module": (["-m", "absent"], {}),
    "recursing module": (["-m", "recurse"], {}),
    "preloaded module": (["-m", "json.tool"], {"input": "[1]"}),
    "program on stdin": (["-", "a"], {"input": SHOW_START}),
    "no arguments": ([], {"input": SHOW_START}),
    "failing on stdin": (["-"], {"input": "print(1)\n1 / 0"}),
    "input": (["-c", "import sys; print(input(), len(sys.stdin.read()))"], {"input": "a\n" * 99_999}),
    "no input": (["-c", "input()"], {}),
    "merged": (["-c", "import sys; print(1); print(2, file=sys.stderr); 1 / 0"], {"merge_output": True}),
    "isolated": (["-I", "show.py"], {}),
    "optimised": (["-OO", "-W", "error", "-c", "assert 0; print(__debug__)"], {}),
    "development mode": (["-X", "dev", "-c", "file = open('made', 'w')"], {}),
    "own variable": (["-c", "import os; os.system('echo $OWN')"], {"env": {"OWN": "1"}}),
    "zone": (["-c", "import time; print(time.tzname)"], {"env": {"TZ": "ABC-3"}}),
    "path": (["show.py"], {"env": {"PYTHONPATH": "inner"}}),
    "hash seed": (["-c", "print(hash('a'))"], {"env": {"PYTHONHASHSEED": "7"}}),
    "file size": (["-c", "open('made', 'w').write('x' * 99_999)"], {"max_file_mb": 0.01}),
}  # fmt: skip
