"""Runs the code of the README and of each guide, and checks what it prints. The list of ops must be current too."""

import runpy

import pytest

import shunter
from tests.drivers import missing
from tests.examples.reader import DOWNLOAD, ROOT, steps_of

# test_search_guide.py follows search.md, and checks its hits as well.
PAGES = [ROOT / "README.md", *sorted(page for page in ROOT.glob("docs/guides/*.md") if page.name != "search.md")]
REFERENCE = sorted(page for page in ROOT.glob("docs/reference/*.md") if any(steps_of(page.read_text())))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_does_what_it_shows(page, reader):
    text = page.read_text()
    assert any(step.shown for step in steps_of(text))
    if page.name == "gpu.md":
        with shunter.Runtime() as rt:
            if "vulkan:0/tiled" not in rt.backends():
                missing("vulkan", "a device")
    reader.follow(text)


@pytest.mark.slow
@pytest.mark.parametrize("page", REFERENCE, ids=lambda page: page.name)
def test_the_examples_of_a_reference_page_run(page, reader):
    """They take for granted what the guides set up."""
    text = page.read_text()
    code = "\n".join(step.code for step in steps_of(text))
    reader.run("export SCIPY_ARRAY_API=1")
    if "model.onnx" in code:
        reader.run(DOWNLOAD.search((ROOT / "docs/guides/serve.md").read_text())[0])
    if "localhost:8000" in code:
        reader.run("shunter serve")
    reader.follow(text)


@pytest.mark.parametrize(
    "block",
    [
        "sh\necho 12\n# 1",
        "sh\necho 12\n# ...1",
        "sh\nfalse",
        """sh\necho '{"error": "no"}'""",
        "sh\ncurl localhost:8000",
        'sh\npip install ".[no-such-extra]"',
        "python\nprint(1)\n# 2",
        "python\nx = 1\n# 1",
        "python\n1 / 0",
    ],
)
def test_a_wrong_page_fails(block, reader):
    with pytest.raises(AssertionError):
        reader.follow(f"```{block}\n```")
    assert reader.follow(f"<!-- not run: it is wrong -->\n```{block}\n```") == []


def test_the_list_of_ops_is_current():
    script = runpy.run_path(str(ROOT / "scripts/write_op_list.py"))
    assert script["source"]() == script["TARGET"].read_text(), "run `make functions`"
