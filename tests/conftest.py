import json
import os
import shutil
import sys

import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

from objectives_core import registry
from tiny import PAIRS, make_model, make_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers already fill the cores.


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tokenizer():
    return make_tokenizer()


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    make_model(tie_word_embeddings=True).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def pairs_file(tmp_path):
    path = tmp_path / "pairs.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    return str(path)


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """Lay a module and its distribution's metadata on the path, as pip would."""
    site = tmp_path_factory.mktemp("site")

    def lay(module, source, requires=""):
        (site / f"{module}.py").write_text(source)
        info = site / f"{module}-1.2.dist-info"
        info.mkdir()
        needs = f"Requires-Dist: {requires}\n" if requires else ""
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.2\n{needs}"
        )
        (info / "entry_points.txt").write_text(f"[objectives_core]\n{module} = {module}\n")
        monkeypatch.syspath_prepend(site)
        registry.catalogue.cache_clear()

    yield lay
    for file in site.glob("*.py"):
        sys.modules.pop(file.stem, None)
    shutil.rmtree(site)
    registry.catalogue.cache_clear()
