"""What a guest boots from: a kernel, an initial ramdisk, and a root with the wheel installed."""

import functools
import hashlib
import lzma
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from machines.debian import Archive

HERE = Path(__file__).parent
PROJECT = HERE.parents[1]
#: Delete this directory to get Debian's newest packages.
CACHE = Path(os.environ.get("RUNWARD_GUESTS", PROJECT / "target/guests")).absolute()
WHEELS = Path(os.environ.get("RUNWARD_WHEELS", PROJECT / "dist")).absolute()

PACKAGES = [
    *("bash", "coreutils", "dash", "diffutils", "findutils", "grep", "sed", "util-linux"),
    *("busybox-static", "curl", "git", "gzip", "libc-bin", "netbase", "procps", "python3"),
]
TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout"]
MODULES = ["virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "tcp_diag", "unix_diag"]

_DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}
#: The guests' Python. Bytecode is compiled on the host, where that is some 30 times faster.
_PYTHON = "python3.11"
_SITE_PACKAGES = f"opt/venv/lib/{_PYTHON}/site-packages"
_COMMAND = "#!/opt/venv/bin/python\nfrom _runward_command import main\nraise SystemExit(main())\n"
#: What Debian's installation scripts would have written, and the guest's one ordinary user.
_SETTINGS = {
    "etc/group": "root:x:0:\ntty:x:5:\nuser:x:4000:\n",
    "etc/hosts": "127.0.0.1 localhost guest\n::1 localhost\n",
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nuser:x:4000:4000::/home/user:/bin/bash\n",
    "opt/venv/pyvenv.cfg": "home = /usr/bin\n",
}


def _run(*argv, **options):
    subprocess.run(argv, check=True, **options)


def _cached(name, recipe, build):
    """The directory that `build` fills. It is built again only if `recipe` changes."""
    directory = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:8]}"
    if not directory.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            built = Path(scratch, "built")
            built.mkdir()
            build(built, Path(scratch))
            built.rename(directory)
    return directory


def kernel(machine):
    """A directory with `vmlinuz` and `initrd`."""
    init = (HERE / "inside/initrd.sh").read_text()

    def build(built, scratch):
        unpacked, initrd = scratch / "unpacked", scratch / "initrd"
        archive = Archive(scratch / "apt", _DEBIAN_NAMES[machine.processor])
        archive.unpack_kernel(machine.kernel_package, unpacked)
        shutil.copy(next(unpacked.glob("boot/vmlinuz-*")), built / "vmlinuz")

        (initrd / "modules").mkdir(parents=True)
        for number, code in enumerate(_modules_in_order(unpacked)):
            (initrd / f"modules/{number:02}.ko").write_bytes(code)
        shutil.copy(unpacked / "bin/busybox", initrd)
        (initrd / "init").write_text(init)
        (initrd / "init").chmod(0o755)

        names = "\n".join(str(path.relative_to(initrd)) for path in sorted(initrd.rglob("*")))
        pack = ["cpio", "--quiet", "--create", "--format=newc", "-O", built / "initrd"]
        _run(*pack, input=names, text=True, cwd=initrd)

    return _cached(machine.kernel_package, (MODULES, init), build)


def _modules_in_order(unpacked):
    """The code of each module that is not built in, after the code of those that it needs."""
    paths = {path.name.split(".")[0].replace("-", "_"): path for path in unpacked.rglob("*.ko*")}

    def load(name):
        if path := paths.pop(name.replace("-", "_"), None):
            code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            for needed in re.search(rb"depends=([\w,-]*)\0", code)[1].decode().split(","):
                yield from load(needed)
            yield code

    return [code for name in MODULES for code in load(name)]


def _install(root, processor, *requirements):
    platforms = [f"--platform=manylinux_2_{minor}_{processor}" for minor in range(17, 37)]
    _run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"),
        *("--root-user-action=ignore", "--no-warn-conflicts", "--no-compile", "--upgrade"),
        *("--only-binary=:all:", f"--python-version={_PYTHON.removeprefix('python')}"),
        *(*platforms, f"--target={root / _SITE_PACKAGES}", *requirements),
    )


def _compile(root, *directories):
    _run(_PYTHON, "-m", "compileall", "-qq", "-s", root, "-p", "/", *directories)


def _system(processor):
    """A root directory with all but the wheel and the tests."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    requirements = [*project["dependencies"], *TEST_TOOLS]

    def build(root, scratch):
        Archive(scratch / "apt", _DEBIAN_NAMES[processor]).unpack(PACKAGES, root)
        for name in ("doc", "info", "locale", "man"):
            shutil.rmtree(root / "usr/share" / name)
        for name in ("dev", "proc", "sys", "tmp", "home/user", "mnt", "opt/venv/bin"):
            (root / name).mkdir(parents=True, exist_ok=True)
        for name, text in _SETTINGS.items():
            (root / name).write_text(text)
        # On an installed Debian, /bin is /usr/bin.
        for program in (root / "bin").iterdir():
            program.rename(root / "usr/bin" / program.name)
        (root / "bin").rmdir()
        (root / "bin").symlink_to("usr/bin")

        (root / "opt/venv/bin/python").symlink_to("/usr/bin/python3")
        _install(root, processor, *requirements)
        _compile(root, root / "usr/lib" / _PYTHON, root / _SITE_PACKAGES)

    return _cached(f"system-{processor}", (PACKAGES, requirements, _SETTINGS), build)


@functools.cache
def root_disk(processor):
    """An image with this processor's wheel and the present tests. It is made once a process."""
    wheels = list(WHEELS.glob(f"runward-*manylinux*_{processor}.whl"))
    assert len(wheels) == 1, f"{WHEELS} needs one wheel for {processor}: run `make wheel`"

    system, image = _system(processor), CACHE / f"root-{processor}.img"
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        root = Path(scratch, "root")
        _run("cp", "--archive", "--link", system, root)
        _install(root, processor, "--no-deps", *wheels)
        (root / "opt/venv/bin/runward").write_text(_COMMAND)
        (root / "opt/venv/bin/runward").chmod(0o755)

        project = root / "home/user/project"
        left_out = shutil.ignore_patterns("__pycache__", "node_modules", "soak", "sweep")
        for name in ("tests", "examples"):
            shutil.copytree(PROJECT / name, project / name, ignore=left_out)
        shutil.copy(PROJECT / "pyproject.toml", project)
        _compile(root, root / _SITE_PACKAGES / "runward", project / "tests")

        _run("chmod", "-R", "a+rX", root)
        make_ext4(image, "2G", "-d", root)
    return image


def make_ext4(image, size, *options):
    image.write_bytes(b"")
    mke2fs = shutil.which("mke2fs", path=f"{os.defpath}:/usr/sbin")
    _run(mke2fs, "-q", "-t", "ext4", "-b", "4096", *options, image, size)
