import json
import os
import stat
import tempfile
from pathlib import Path

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import looprig_trio as lr
from looprig_trio.tools import Files, command
from support import Script, call, results, running, until


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "secret.txt").write_text("classified\n")
    return tmp_path / "root"


async def use(files, name, **arguments):
    files = files if isinstance(files, Files) else Files(files)
    loop = lr.Loop("a", model=Script(call(name, **arguments)), tools=files.all)
    async with running(lr.Rig(loop, access={"file.write": "allow", "file.read_secret": "allow"})) as session:
        await session.ask("go")
        return (await results(session))[0]


async def pages(files, name, key, **arguments):
    found, rest = [], {}
    while rest is not None:
        page = json.loads((await use(files, name, **arguments, **rest)).text)
        found.append(page[key])
        rest = page["next"]
    return found


async def read(files, path, **arguments):
    header, *lines = (await use(files, "read_file", path=path, **arguments)).text.split("\n")
    return json.loads(header), lines


@pytest.mark.parametrize(
    "data", [b"a\nb\x0c\n\nc\n", b"\xef\xbb\xbfa\r\nb\x0c\r\n\r\nc\r\n", b"a\rb\x0c\r\rc", b"a\r\nb\x0c\n\nc"]
)
async def test_a_file_reads_the_same_however_it_was_saved(root, data):
    (root / "f").write_bytes(data)
    assert await read(root, "f") == ({"path": "f", "next": None, "cut_lines": []}, ["1\ta", "2\tb\x0c", "3\t", "4\tc"])
    [matches] = await pages(root, "search_files", "matches", pattern="^[ac]$")
    assert matches == [{"path": "f", "line": 1, "text": "a"}, {"path": "f", "line": 4, "text": "c"}]


async def test_reading_is_paged_by_lines_and_by_bytes(root):
    (root / "f").write_text("".join(f"line {n}\n" for n in range(1, 301)))
    (root / "empty").touch()
    header, lines = await read(root, "f", start_line=7, max_lines=2)
    assert (header["next"], lines) == ({"start_line": 9}, ["7\tline 7", "8\tline 8"])
    seen, rest = [], {}
    while rest is not None:
        header, lines = await read(Files(root, page_bytes=1000), "f", **rest)
        assert len("\n".join(lines)) <= 1000
        seen, rest = seen + lines, header["next"]
    assert seen == [f"{n}\tline {n}" for n in range(1, 301)]
    assert "only 300 lines" in (await use(root, "read_file", path="f", start_line=301)).text
    assert (await read(root, "empty"))[1] == []


async def test_a_huge_line_is_cut_and_can_be_read_further(root):
    (root / "f").write_text("x" * 5000 + "needle" + "y" * 5_000_000 + "\n" + "z" * 2000 + "\nneedle")
    header, lines = await read(root, "f")
    assert (header["cut_lines"], lines) == ([1], ["1\t" + "x" * 2000, "2\t" + "z" * 2000, "3\tneedle"])
    assert (await read(root, "f", start_column=5001))[1][0].startswith("1\tneedley")
    found = json.loads((await use(root, "search_files", pattern="needle")).text)
    assert [(m["line"], m.get("cut"), "needle" in m["text"]) for m in found["matches"]] == [
        (1, True, True),
        (3, None, True),
    ]
    assert found["skipped"] == {"end of a very long line": 1}


async def test_what_is_not_text_is_refused_or_skipped_and_nothing_blocks(root):
    os.mkfifo(root / "fifo")
    (root / "loop").symlink_to("loop")
    (root / "up").symlink_to(".")
    (root / "binary").write_bytes(b"hit\0")
    (root / "latin").write_bytes(b"hit caf\xe9\n")
    with (root / "huge").open("wb") as file:
        file.truncate(2**30)
    reasons = {
        "fifo": "regular",
        "loop": "symbolic",
        "binary": "Binary",
        "huge": "MiB",
        ".": "directory",
        "x": "No such",
    }
    for path, why in reasons.items():
        for name, more in ("read_file", {}), ("edit_file", {"old_text": "hit", "new_text": ""}):
            result = await use(root, name, path=path, **more)
            assert (result.status, why in result.text) == ("error", True), result.text
    assert "regular" in (await use(root, "write_file", path="fifo", content="")).text
    assert "Binary" in (await use(root, "search_files", path="binary", pattern="hit")).text
    assert "No such" in (await use(root, "search_files", path="x", pattern="hit")).text
    assert json.loads((await use(root, "search_files", pattern="hit")).text) == {
        "next": None,
        "skipped": {"binary file": 1, "other": 1, "very large file": 1, "symlink": 2, "file that is not UTF-8": 1},
        "not_utf8": ["latin"],
        "matches": [],
    }


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1252", "not UTF-8"), ("shift_jis", "not UTF-8"), ("utf-16", "UTF-16"), ("utf-32", "UTF-32")],
)
async def test_another_encoding_is_refused_by_name_and_left_alone(root, encoding, name):
    data = ("hit\n" * 300_000 + "§\n").encode(encoding)
    (root / "f").write_bytes(data)
    for tool, more in {
        "read_file": {},
        "search_files": {"pattern": "hit"},
        "write_file": {"content": "x"},
        "edit_file": {"old_text": "hit", "new_text": "x", "replace_all": True},
    }.items():
        result = await use(root, tool, path="f", **more)
        assert (result.status, name in result.text) == ("error", True), result.text
    assert (root / "f").read_bytes() == data


@pytest.mark.parametrize(
    ("before", "content", "after"),
    [
        (b"\xef\xbb\xbfa\r\nb\r\n", "a\nc\n", b"\xef\xbb\xbfa\r\nc\r\n"),
        (b"\xef\xbb\xbfa\r\n", "\ufeffa\r\nc", b"\xef\xbb\xbfa\r\nc"),
        (b"a\rb", "a\nc\n", b"a\rc\r"),
        (b"a\n", "a\r\nc\r\n", b"a\nc\n"),
        (b"a\nb\r\nc\r\n", "new\na\nb\n", b"new\r\na\nb\r\n"),
        (b"a\rb\n\n", "a\n\n", b"a\r\r\n"),
        (b"", "a\r\nb\n", b"a\r\nb\n"),
        (b"\0\xff\r\n", "a\n", b"a\n"),
    ],
)
async def test_a_write_keeps_the_bom_and_endings_of_the_file(root, before, content, after):
    (root / "f").write_bytes(before)
    assert json.loads((await use(root, "write_file", path="f", content=content)).text)["bytes"] == len(after)
    assert (root / "f").read_bytes() == after


TREE = [
    ".cfg",
    "a.py",
    "b.js",
    "lib/src/test.py",
    "src/conftest.py",
    "src/deep/c.ts",
    "src/deep/test.py",
    "src/test.py",
]


@pytest.mark.parametrize(
    ("path", "glob", "expected"),
    [
        (".", "src/**/test.py", "src/deep/test.py src/test.py"),
        (".", "src/*.py", "src/conftest.py src/test.py"),
        (".", "*.{js,ts}", "b.js src/deep/c.ts"),
        (".", "{lib,src/deep}/**/*.py", "lib/src/test.py src/deep/test.py"),
        (".", "*.{js}", "b.js"),
        (".", "./*.py", "a.py"),
        (".", "/*.py", "a.py"),
        (".", "[^a].??", "b.js src/deep/c.ts"),
        (".", "*cfg", ".cfg"),
        (".", "!*.py", ".cfg b.js src/deep/c.ts"),
        (".", "!src/", ".cfg a.py b.js"),
        ("src", "deep/*.ts", "src/deep/c.ts"),
        ("src", "src/deep/*.ts", "src/deep/c.ts"),
    ],
)
async def test_globs_match_as_in_ripgrep(root, path, glob, expected):
    for name in TREE:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("hit")
    [entries] = await pages(root, "list_files", "entries", path=path, glob=glob)
    [matches] = await pages(root, "search_files", "matches", path=path, glob=glob, pattern="hit")
    assert [each["path"] for each in entries if each["kind"] == "file"] == expected.split()
    assert [each["path"] for each in matches] == expected.split()


@pytest.mark.parametrize("glob", ["{1..999999999}", "{a,b}" * 40])
async def test_a_glob_with_too_many_alternatives_is_refused(root, glob):
    assert "The glob cannot be used" in (await use(root, "list_files", glob=glob)).text


@pytest.mark.parametrize(
    "path", ["../secret.txt", "ABSOLUTE", "link", "out/secret.txt", "loop/../link", "a\0", "\ud800"]
)
async def test_no_path_leads_outside(root, path):
    secret = root.parent / "secret.txt"
    (root / "link").symlink_to(secret)
    (root / "out").symlink_to("..")
    (root / "loop").symlink_to("loop")
    path = str(secret) if path == "ABSOLUTE" else path
    for name, more in {
        "read_file": {},
        "list_files": {},
        "search_files": {"pattern": "."},
        "write_file": {"content": "x"},
        "edit_file": {"old_text": "c", "new_text": "x", "replace_all": True},
    }.items():
        result = await use(root, name, path=path, **more)
        assert result.status == "error"
        assert "The tool failed" not in result.text
    with pytest.raises(lr.ToolError):
        Files(root).resolve(path)
    assert await pages(root, "search_files", "matches", pattern="classified") == [[]]
    assert secret.read_text() == "classified\n"


async def test_links_and_absolute_paths_inside_the_root_work(root):
    (root / "f").write_text("old")
    (root / "link").symlink_to("f")
    assert Files(root).resolve("link") == Files(root).resolve(str(root / "f")) == root / "f"
    await use(root, "write_file", path="link", content="new")
    assert (root / "link").is_symlink()
    assert (root / "f").read_text() == "new"


@pytest.mark.parametrize("name", ["a\nb", " lead", "trail ", "caf\udce9", 'q"\\', "é:1: x", "-rf", "\x1b[2J"])
async def test_odd_names_come_back_as_they_can_be_used(root, name):
    assert (await use(root, "write_file", path=f"d/{name}", content="hit")).status == "ok"
    assert os.listdir(root / "d") == [name]
    listing = (await use(root, "list_files", path="d")).text
    [entry] = json.loads(listing.encode())["entries"]
    assert (await read(root, entry["path"]))[1] == ["1\thit"]
    assert await pages(root, "search_files", "matches", pattern="hit") == [
        [{"path": f"d/{name}", "line": 1, "text": "hit"}]
    ]


async def test_paging_visits_everything_once(root):
    paths = [f"{d}/{n}.txt" for d in ("a", "a/b", "a.b", "z") for n in range(3)]
    for path in [*paths, ".git/HEAD"]:
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_text("hit\nmiss\nhit\n")
    entries = [entry for page in await pages(Files(root, page_bytes=1), "list_files", "entries") for entry in page]
    assert sorted(entry["path"] for entry in entries) == sorted([*paths, ".git", "a", "a/b", "a.b", "z"])
    assert entries[0] == {"path": ".git", "kind": "skipped directory"}
    found = await pages(Files(root, page_bytes=260), "search_files", "matches", pattern="HIT", ignore_case=True)
    assert len(found) > 3
    assert sorted((m["path"], m["line"]) for page in found for m in page) == sorted(
        (path, line) for path in paths for line in (1, 3)
    )
    for arguments, count in [
        ({"glob": "**/0.txt"}, 4),
        ({"glob": "a/**/*.txt"}, 6),
        ({"recursive": False}, 4),
        ({"path": ".git"}, 1),
    ]:
        assert len((await pages(root, "list_files", "entries", **arguments))[0]) == count


async def test_tens_of_thousands_of_files(root):
    (root / "0").write_text("hit")
    for n in range(1, 20_000):
        os.link(root / "0", root / str(n))
    listed = await pages(root, "list_files", "entries")
    assert len({entry["path"] for page in listed for entry in page}) == sum(map(len, listed)) == 20_000
    result = await use(root, "search_files", pattern="hit")
    assert len(result.text) < 66_000
    assert json.loads(result.text)["next"]


async def test_a_pattern_cannot_hang_the_process(root):
    (root / ("a" * 200)).write_text("a" * 200 + "!")
    result = await use(Files(root, search_timeout=0.5), "search_files", pattern="(a+)+$")
    assert (result.status, "simpler pattern" in result.text) == ("error", True)
    assert await pages(root, "list_files", "entries", glob="*a" * 100 + "b") == [[]]
    for pattern in "(", "a{99999999999}", "(" * 2000:
        assert "not a valid" in (await use(root, "search_files", pattern=pattern)).text


async def test_an_edit_keeps_endings_bytes_and_mode(root):
    (root / "f").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\ncaf\xe9\nend")
    (root / "f").chmod(0o751)
    await use(root, "edit_file", path="f", old_text="one\ntwo", new_text="1\n2\n3")
    assert (root / "f").read_bytes() == b"\xef\xbb\xbf1\r\n2\r\n3\r\ncaf\xe9\nend"
    assert stat.S_IMODE((root / "f").stat().st_mode) == 0o751
    assert os.listdir(root) == ["f"]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    *[st.text("ab\n", max_size=4)] * 3, st.text("ab\n", min_size=1, max_size=3), st.sampled_from(["\n", "\r\n", "\r"])
)
def test_replacing_all_is_str_replace_in_the_files_own_endings(before, after, new, old, ending):
    text = before + old + after + "\n"
    with tempfile.TemporaryDirectory() as root:
        Path(root, "f").write_text(text, newline=ending)
        trio.run(lambda: use(root, "edit_file", path="f", old_text=old, new_text=new, replace_all=True))
        assert Path(root, "f").read_bytes() == text.replace(old, new).replace("\n", ending).encode()


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [("aa", "x", "more than once"), ("b", "x", "not in the file"), ("", "x", "empty"), ("aaa", "\ud800", "surrogate")],
)
async def test_a_refused_edit_changes_nothing(root, old, new, why):
    (root / "f").write_text("aaa")
    assert why in (await use(root, "edit_file", path="f", old_text=old, new_text=new)).text
    assert (root / "f").read_text() == "aaa"


async def test_a_failed_write_leaves_the_old_file_and_no_litter(root, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (root / "f").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in (await use(root, "write_file", path="f", content="new")).text
    (root / "f").chmod(0o444)
    assert "read-only" in (await use(root, "write_file", path="f", content="new")).text
    assert [(path.name, path.read_text()) for path in root.iterdir()] == [("f", "old")]


async def test_sessions_that_edit_one_file_lose_nothing(root):
    (root / "f").write_text("".join(f"<{n}>" for n in range(12)))
    files = Files(root)
    async with trio.open_nursery() as nursery:
        for n in range(12):
            nursery.start_soon(lambda n=n: use(files, "edit_file", path="f", old_text=f"<{n}>", new_text="."))
    assert (root / "f").read_text() == "." * 12


@pytest.mark.parametrize("target", ["..", "other"])
async def test_an_approval_does_not_follow_a_link_made_while_it_waited(root, target):
    (root / "other").mkdir()
    model = Script(call("write_file", path="d/secret.txt", content="x"))
    async with running(lr.Loop("a", model=model, tools=Files(root).all)) as session:
        ticket = await session.submit("go")
        await until(session.gates)
        [gate] = session.gates()
        assert [(r.kind, r.match) for r in gate.requirements] == [("file.write", str(root / "d/secret.txt"))]
        (root / "d").symlink_to(target)
        await session.answer(gate.id, "approve")
        if target == "other":
            await until(lambda: session.gates() not in ([], [gate]))
            assert session.gates()[0].summary == "Change other/secret.txt"
            await session.answer(session.gates()[0].id, "deny")
        await ticket.reply()
        assert (await results(session))[0].status == ("denied" if target == "other" else "error")
    assert (root.parent / "secret.txt").read_text() == "classified\n"
    assert os.listdir(root / "other") == []


async def test_a_missing_root_is_named(root):
    with pytest.raises(lr.errors.DefinitionError, match="nowhere"):
        Files(root / "nowhere")
    assert "give Files a root" in (await use(Files(), "list_files")).text


@pytest.mark.parametrize("path", [".git/config", "sub/.GIT/hooks/pre-commit", "link/config", "new/", "new/."])
async def test_git_and_directories_are_not_written(root, path):
    (root / ".git").mkdir()
    (root / ".git/config").write_text("old")
    (root / "link").symlink_to(".git")
    assert (await use(root, "write_file", path=path, content="new")).status == "error"
    assert (await use(root, "edit_file", path=path, old_text="old", new_text="new")).status == "error"
    assert (await read(root, ".git/config"))[1] == ["1\told"]
    assert sorted(os.listdir(root)) == [".git", "link"]


async def test_a_store_in_use_is_out_of_reach(root):
    async with running(lr.Loop("a", model=Script()), root / "s.db"):
        names = os.listdir(root)
        assert len(names) == 4
        for name in names:
            assert "in use" in (await use(root, "write_file", path=name, content="")).text
            assert "in use" in (await use(root, "read_file", path=name)).text
        assert (await use(root, "write_file", path="s.db.txt", content="")).status == "ok"


async def test_a_tilde_is_the_home_directory(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent))
    assert Files("~/root").resolve(".") == lr.Workspace("~/root").root == root
    async with running(lr.Loop("a", model=Script()), "~/root/s.db"):
        assert "s.db" in os.listdir(root)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [(Files().all, "unpack it"), (Files(), r"\.all"), (command, r"call command\(\)"), (use, "@tool")],
    ids=range(4),
)
def test_what_is_no_tool_gets_advice(mistake, advice):
    with pytest.raises(lr.errors.DefinitionError, match=advice):
        lr.Loop("a", model=Script(), tools=[mistake])
