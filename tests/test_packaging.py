import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_the_whole_package_and_works_outside_the_checkout(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    (wheel,) = tmp_path.glob("ipymemguard-*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    sources = {path.relative_to(ROOT) for path in (ROOT / "memguard").rglob("*.py*") if path.suffix != ".pyc"}
    assert all((tmp_path / "site" / path).exists() for path in {*sources, Path("memguard/py.typed")})
    script = (
        "import datasets, memguard; print(memguard.__file__);"
        "print(memguard.map(datasets.Dataset.from_dict({'n': [3]}), lambda r: {'v': r['n'] + 1})[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site", text=True)
    assert printed.splitlines() == [str(tmp_path / "site/memguard/__init__.py"), "{'n': 3, 'v': 4}"]
