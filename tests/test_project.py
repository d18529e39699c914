"""Holds the docs and the package's layout to what they say."""

import ast
import collections
import inspect
import re

import pytest
import yaml

import hvdtape as hvd
from hvdtape._compat.versions import NEWEST_TESTED
from tests.support import jobs
from tests.support.docstrings import HOROVOD, PUBLIC

PAGES = [*jobs.ROOT.glob("*.md"), *sorted(jobs.ROOT.glob("docs/*.md"))]
SOURCES = sorted((jobs.ROOT / "hvdtape").rglob("*.py"))


def test_the_examples_in_the_docs_run():
    pages = [page for page in PAGES if "```python" in page.read_text()]
    output = jobs.succeed("mpi4py", 2, "-m", "tests.programs.doc_examples", *pages)
    assert output.count("ran /") == 2 * len(pages) > 0


def test_every_public_name_is_in_the_reference():
    listed = re.findall(r"^::: hvdtape\.(.+)$", (jobs.ROOT / "docs/api.md").read_text(), re.M)
    assert sorted(listed) == sorted([*hvd.__all__, *HOROVOD])


def described_arguments(value):
    return set(re.findall(r"^ +\**(\w+): ", value.__doc__, re.M))


@pytest.mark.parametrize("name", PUBLIC | HOROVOD)
def test_a_docstring_gives_the_arguments_the_result_and_an_example(name):
    value = (PUBLIC | HOROVOD)[name]
    described = described_arguments(value)
    if name in HOROVOD:  # It points to a top-level name, and adds what that one lacks.
        described = set(re.findall(r"`(\w+)`", value.__doc__))
        for other in re.findall(r"`hvdtape\.(.+?)`", value.__doc__):
            described |= described_arguments(PUBLIC[other])
    signature = inspect.signature(value.__init__ if inspect.isclass(value) else value)
    if getattr(value, "__init__", None) is not object.__init__:
        assert described >= set(signature.parameters) - {"self"}
    assert signature.return_annotation in (None, signature.empty) or "Returns" in value.__doc__
    assert ">>> " in value.__doc__


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_troubleshooting_quotes_real_messages():
    nodes = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))]
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    texts += "".join(path.read_text() for path in jobs.ROOT.glob("hvdtape/_native/src/*"))
    rows = re.findall(r"^\| (`.*?) \|", (jobs.ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = [quote for row in rows for quote in re.findall("`(.*?)`", row)]
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in texts] == []


def test_imports_point_down_the_map_of_the_code():
    """So there is no circle between folders. The modules that only list public names are above."""
    rows = re.findall(r"^\| `(_\w+)/` \|", (jobs.ROOT / "CONTRIBUTING.md").read_text(), re.M)
    folders = {path.parent.name for path in jobs.ROOT.glob("hvdtape/_*/__init__.py")}
    assert (len(rows), set(rows)) == (10, folders)
    for level, folder in enumerate(rows):
        assert (jobs.ROOT / "tests" / folder.lstrip("_")).is_dir()
        for path in (jobs.ROOT / "hvdtape" / folder).rglob("*.py"):
            imported = re.findall(r"^ *from hvdtape(?:\.| import )(\w+)", path.read_text(), re.M)
            imported += re.findall(r'import_module\("hvdtape\.(\w+)', path.read_text())
            assert set(imported) <= {*rows[level:], *["_api"] * (folder == "_cli")}, path


def test_no_two_classes_have_one_name():
    """Only Horovod's modules repeat names: those of the classes that they adapt."""
    names = collections.Counter(
        node.name
        for path in SOURCES
        if "_horovod" not in path.parts
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_the_recipes_give_a_rank_what_it_needs():
    def recipe(name):
        return (jobs.ROOT / "docker" / name).read_text()

    assert re.search(r"^#SBATCH --cpus-per-task=[2-9]", recipe("slurm.sbatch"), re.M)
    assert re.search(r"srun .*--cpus-per-task", recipe("slurm.sbatch"))
    assert "ibverbs-providers" in recipe("gpu.Dockerfile").rpartition("FROM")[2]
    job = yaml.safe_load(recipe("mpijob.yaml"))["spec"]
    (worker,) = job["mpiReplicaSpecs"]["Worker"]["template"]["spec"]["containers"]
    assert job["launcherCreationPolicy"] == "WaitForWorkersReady"
    assert f"\nPort {worker['readinessProbe']['tcpSocket']['port']}\n" in recipe("sshd_config")


def test_the_newest_tested_versions_are_those_in_the_manual():
    row = re.search(r"^\| Newest \|.*", (jobs.ROOT / "docs/tested.md").read_text(), re.M)[0]
    assert " | ".join(f"{major}.{minor}" for major, minor in NEWEST_TESTED.values()) in row


def test_tf_keras_is_imported_only_by_the_support_for_keras_2():
    importers = [p for p in SOURCES if re.search(r"^ *(import|from) tf_keras", p.read_text(), re.M)]
    assert {path.parent.name for path in importers} == {"keras2"}
