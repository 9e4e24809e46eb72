"""The file tools hand over no file of secrets without leave."""

import asyncio
import json

import pytest

import looprig_trio as lr
from looprig_trio.tools import Files
from support import Script, call, results, running, until
from workspace.helpers import write

KEY = "hunter2"
PEM = f"-----BEGIN RSA PRIVATE KEY-----\n{KEY}\n-----END RSA PRIVATE KEY-----\n"
SECRET_NAMES = """
    .env .ENV api/.env.production prod.env .env.bak .envrc id_ed25519 tls.key server.pem store.p12 .git/config
    .git/modules/lib/config .netrc .npmrc .pypirc .pgpass .git-credentials .aws/credentials .ssh/deploy .kube/config
    .docker/config.json client_secret_1.json .streamlit/secrets.toml terraform.tfstate.backup #.env#
    secrets.prod.yaml secrets/db_password.txt .envs/.production/.django env.local .mcp.json
""".split()  # noqa: SIM905
ORDINARY_NAMES = """
    .env.example .env.local.sample example.env .env.template id_ed25519.pub ca-bundle.pem env.py secrets.py config
    .git/HEAD .gitignore .ssh/known_hosts venv/.env/site.py credentials.example.json docs/credentials.md
    secrets/store.py
""".split()  # noqa: SIM905


async def use(root, *calls, access=None, **rig_options):
    loop = lr.Loop("a", model=Script(list(calls)), tools=Files(root, skip=()).all)
    access = access or {"file.write": "allow", "file.read_secret": "deny"}
    async with running(lr.Rig(loop, access=access, **rig_options)) as session:
        await session.ask("go")
        return await results(session)


async def test_secrets_are_known_by_name(tmp_path):
    names = SECRET_NAMES + ORDINARY_NAMES
    write(tmp_path, dict.fromkeys(names, KEY))
    found, *read = await use(tmp_path, call("search_files", pattern=KEY), *[call("read_file", path=n) for n in names])
    assert [name for name, result in zip(names, read, strict=True) if result.status == "denied"] == SECRET_NAMES
    page = json.loads(found.text)
    assert {match["path"] for match in page["matches"]} == set(ORDINARY_NAMES)
    assert page["skipped"] == {"file that may hold secrets": len(SECRET_NAMES)}
    assert len(page["may_hold_secrets"]) == 20


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (PEM, "denied"),
        (PEM.replace("\n", "\r\n"), "denied"),
        (json.dumps({"private_key": PEM}), "denied"),
        ("\n" * (2**20 - 9) + PEM, "denied"),
        ('if line == "-----BEGIN RSA PRIVATE KEY-----":\n    parse()', "ok"),
        (PEM.replace("RSA PRIVATE KEY", "CERTIFICATE"), "ok"),
    ],
    ids=range(6),
)
async def test_a_private_key_is_known_under_any_name(tmp_path, text, status):
    write(tmp_path, {"notes": text})
    read, found = await use(tmp_path, call("read_file", path="notes"), call("search_files", pattern="BEGIN"))
    assert (read.status, bool(json.loads(found.text)["matches"])) == (status, status == "ok")


async def test_no_path_glob_or_link_leads_to_a_secret(tmp_path):
    write(tmp_path, {".env": KEY, ".git/config": KEY, "vault/live": KEY})
    (tmp_path / "notes").symlink_to(".env")
    (tmp_path / "repo").symlink_to(".git")
    (tmp_path / ".env.local").symlink_to("vault/live")
    paths = [".env", "vault/../.env", str(tmp_path / ".env"), "notes", "repo/config", ".env.local"]
    reads = await use(tmp_path, *[call("read_file", path=path) for path in paths])
    assert {result.status for result in reads} == {"denied"}
    searches = [call("search_files", pattern=".", path=path) for path in [*paths, "repo"]]
    for result in await use(tmp_path, *searches, call("search_files", pattern=".", glob=".env")):
        assert (KEY in result.text, len(json.loads(result.text)["may_hold_secrets"])) == (False, 1)


@pytest.mark.parametrize(("root", "name"), [(".git", "config"), (".ssh/work", "deploy")])
async def test_the_root_may_itself_be_a_place_of_secrets(tmp_path, root, name):
    write(tmp_path / root, {name: KEY})
    read, found = await use(tmp_path / root, call("read_file", path=name), call("search_files", pattern="."))
    assert (read.status, KEY in found.text) == ("denied", False)


async def test_a_person_may_give_leave(tmp_path):
    write(tmp_path, {".env": KEY})
    model = Script(call("read_file", path=".env"))
    async with running(lr.Loop("a", model=model, tools=Files(tmp_path).read_only)) as session:
        ticket = await session.submit("go")
        await until(session.gates)
        [gate] = session.gates()
        assert [(each.kind, each.match) for each in gate.requirements] == [("file.read_secret", f"{tmp_path}/.env")]
        await session.answer(gate.id, "approve")
        await ticket.reply()
        assert KEY in (await results(session))[0].text


def test_the_policy_may_give_leave_on_asyncio_too(tmp_path):
    async def main():
        loop = lr.Loop("a", model=Script(call("read_file", path=".env")), tools=Files(tmp_path).read_only)
        rig = lr.Rig(loop, access={"file.read_secret": "allow"})
        async with lr.aio.open_runtime(rig, store=lr.MemoryStore()) as runtime:
            await (session := await runtime.session()).ask("go")
            return (await results(session))[0].text

    write(tmp_path, {".env": KEY})
    assert KEY in asyncio.run(main())


async def test_the_policy_is_not_asked_about_other_reads(tmp_path):
    write(tmp_path, {"app.py": "x"})
    reads = [call("read_file", path=path) for path in ("app.py", ".env", "../outside")]
    assert [each.status for each in await use(tmp_path, *reads, access=lambda _: "deny")] == ["ok", "error", "error"]


async def test_an_edit_cannot_guess_at_a_secret(tmp_path):
    write(tmp_path, {".env": KEY})
    guesses = [call("edit_file", path=".env", old_text=guess, new_text=guess) for guess in ("hun", "hux")]
    right, wrong = await use(tmp_path, *guesses)
    assert (right.status, right.text) == ("denied", wrong.text)


@pytest.mark.parametrize("asked", [call("read_file", path="a"), call("edit_file", path="a", old_text=KEY, new_text="")])
async def test_a_secret_that_takes_the_place_of_a_screened_file_is_not_read(tmp_path, asked):
    class Swap:
        async def around_tool(self, tool_call, run, ctx):
            (tmp_path / "a").unlink()
            (tmp_path / "a").symlink_to(".env")
            return await run()

    write(tmp_path, {"a": "plain", ".env": KEY})
    [result] = await use(tmp_path, asked, hooks=[Swap()])
    assert (result.status, "no leave" in result.text) == ("error", True)


async def test_a_hustle_is_refused(tmp_path):
    write(tmp_path, {".env": KEY})
    model = Script(call("read_file", path=".env"))
    hustle = lr.Hustle("look", model=model, instructions="", tools=Files(tmp_path).read_only)
    async with running(lr.Rig(lr.Loop("a", model=Script()), hustles=[hustle])) as session:
        with pytest.raises(lr.errors.RunError, match="access_refused"):
            await session.run_hustle("look", "go")
