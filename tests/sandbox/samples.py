"""Small programs, projects and packages for sandboxed runs to work on."""

import zipfile

#: The part of a program that says whether the sandbox allows an action.
WORKS = """
def works(action):
    try:
        action()
    except OSError:
        return False
    return True
"""
HOOKS = """
repos:
- repo: local
  hooks:
  - {id: note, name: note, language: system, entry: touch hooked, pass_filenames: false}
"""
JAVA = """
public class Main {
    public static void main(String[] words) throws Exception {
        var file = java.nio.file.Files.createTempFile("sample", ".txt");
        java.nio.file.Files.writeString(file, "written");
        System.out.println(java.nio.file.Files.readString(file));
        java.nio.file.Files.delete(file);
    }
}
"""


def write_wheel(directory):
    path = directory / "sample-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("sample.py", "print('imported')\ndef main(): print('ran')\n")
        info = "sample-1.0.dist-info"
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: sample\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/entry_points.txt", "[console_scripts]\nsample = sample:main\n")
        archive.writestr(f"{info}/RECORD", "")
    return path
