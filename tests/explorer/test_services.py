"""`check_rig(asyncio=True)` on services that use httpx, asyncpg, SQLAlchemy and aiosqlite, with real servers."""

import os
from functools import partial

import pytest

from looprig_trio.testing import ExplorationError, check_rig

from .services import SERVICES, World

MENDED_RUNS = int(os.environ.get("LOOPRIG_MENDED_RUNS", "15"))


@pytest.mark.parametrize("name", SERVICES)
def test_the_bug_is_found_and_its_mend_passes(name, tmp_path, postgres_url):
    make, words, options = SERVICES[name]
    with World(tmp_path, postgres_url).serving() as world:
        with pytest.raises(ExplorationError) as caught:
            check_rig(partial(make, False, world), "go", asyncio=True, **options)
        assert words in str(caught.value).partition("\n")[0]
        result = check_rig(partial(make, True, world), "go", asyncio=True, max_runs=MENDED_RUNS, **options)
    print(f"found in run {caught.value.runs}; mended, {result}")
    assert result.runs > 1
