"""Ten asyncio services on real libraries, each with a bug that `mend` takes out.

Each is `make(mend, world)`, where the world has a loopback HTTP server, a PostgreSQL database and a directory.
"""

import asyncio
import json
import sqlite3
import threading
import uuid
from contextlib import asynccontextmanager, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import aiosqlite
import asyncpg
import httpx
import psycopg
from sqlalchemy import select, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import looprig_trio as lr

from .programs import calling, rig_of

SERVICES = {}


def finds(words, **options):
    def add(make):
        SERVICES[make.__name__] = make, words, options
        return make

    return add


class World:
    """`posts` has the path and the body of each request that the server took. It takes one for each key."""

    def __init__(self, directory, database):
        self.directory, self.database, self.posts, self._files = directory, database, [], count()

    @contextmanager
    def serving(self):
        world = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
                if "key" not in body or (self.path, body) not in world.posts:
                    world.posts.append((self.path, body))
                self.send_response(204)
                self.end_headers()

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            server.handle_error = lambda *_: None  # a client that crashes hangs up
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            self.url = f"http://127.0.0.1:{server.server_port}"
            yield self
            server.shutdown()

    async def post(self, path, **body):
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            await client.post(self.url + path, json=body)

    def sql(self, statements):
        with psycopg.connect(self.database, autocommit=True) as connection:
            cursor = connection.execute(statements)
            return cursor.fetchone() if cursor.description else None

    def sqlite(self, script):
        path = self.directory / f"{next(self._files)}.db"
        with closing(sqlite3.connect(path)) as db:
            db.executescript(script)
        return path

    def pool(self):
        return asyncpg.create_pool(self.database, min_size=0, max_size=2)


def row(path, query):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(query).fetchone()


def twice(tool):
    return lr.Rig(lr.Loop("agent", model=calling(tool.name, tool.name), tools=[tool]))


@asynccontextmanager
async def engine_for(url):
    engine = create_async_engine(url)
    try:
        yield engine
    finally:
        await engine.dispose()


@finds("charged twice")
def httpx_retries_after_a_timeout(mend, world):
    world.posts.clear()

    @lr.tool
    async def charge(ctx: lr.ToolContext) -> None:
        for _ in range(2):
            try:
                return await world.post("/charges", **({"key": ctx.call_id} if mend else {}))
            except httpx.TimeoutException:
                await asyncio.sleep(1)
        raise lr.errors.OutcomeUnknownError("the bank does not answer")

    def verify():
        assert len(world.posts) <= 1, "charged twice"

    return rig_of(charge), verify


@finds("the refresh token was used twice", max_faults=0)
def httpx_refreshes_a_token_in_two_calls(mend, world):
    world.posts.clear()
    tokens, lock = {}, asyncio.Lock()

    async def token():
        if "access" not in tokens:
            await world.post("/token")
            tokens["access"] = "new"

    @lr.tool
    async def search() -> None:
        async with lock if mend else asyncio.Lock():
            await token()

    def verify():
        assert len(world.posts) <= 1, "the refresh token was used twice"

    return twice(search), verify


@finds("a deletion is not in the audit log")
def httpx_audits_in_the_background(mend, world):
    world.posts.clear()
    background = set()

    @lr.tool
    async def delete_user() -> None:
        audit = world.post("/audit")
        if mend:
            await audit
        else:
            background.add(asyncio.create_task(audit))
        await world.post("/delete")

    def verify():
        paths = [path for path, _ in world.posts]
        assert "/audit" in paths or "/delete" not in paths, "a deletion is not in the audit log"

    return rig_of(delete_user), verify


@finds("money has vanished")
def asyncpg_transfers_without_a_transaction(mend, world):
    world.sql(
        "drop table if exists accounts; create table accounts as select * from (values (1, 100), (2, 0)) v(id, n)"
    )

    @lr.tool
    async def transfer(ctx: lr.ToolContext) -> None:
        async with (
            (await ctx.resource("pool", world.pool)).acquire() as db,
            db.transaction() if mend else asyncio.Lock(),
        ):
            await db.execute("update accounts set n = n - 10 where id = 1")
            await db.execute("update accounts set n = n + 10 where id = 2")

    def verify():
        assert world.sql("select sum(n) from accounts") == (100,), "money has vanished"

    return rig_of(transfer), verify


@finds("the last seat was sold twice")
def asyncpg_checks_and_then_sells(mend, world):
    world.sql("drop table if exists seats; create table seats as select 1 as free")

    @lr.tool
    async def sell(ctx: lr.ToolContext) -> None:
        async with (await ctx.resource("pool", world.pool)).acquire() as db, db.transaction():
            if await db.fetchval("select free from seats" + " for update" * mend) > 0:
                await db.execute("update seats set free = free - 1")

    def verify():
        assert world.sql("select free from seats")[0] >= 0, "the last seat was sold twice"

    return twice(sell), verify


@finds("two invoices")
def asyncpg_makes_its_key_inside_the_step(mend, world):
    world.sql("drop table if exists invoices; create table invoices (id text primary key)")

    async def bill(input: str, ctx: lr.ToolContext) -> None:
        async def insert():
            db = await asyncpg.connect(world.database)
            try:
                id = ctx.call_id if mend else str(uuid.uuid4())
                await db.execute("insert into invoices values ($1) on conflict do nothing", id)
            finally:
                await db.close()

        await ctx.sleep("the end of the month", 86_400)
        await ctx.step("insert", insert, idempotent=True)

    def verify():
        assert world.sql("select count(*) from invoices")[0] <= 1, "two invoices"

    return lr.Rig(lr.Workflow("bill", bill)), verify


@finds("an order has no lines")
def sqlalchemy_commits_an_order_before_its_lines(mend, world):
    path = world.sqlite("create table orders (id); create table lines (id)")

    @lr.tool
    async def order(ctx: lr.ToolContext) -> None:
        engine = await ctx.resource("engine", lambda: engine_for(f"sqlite+aiosqlite:///{path}"))
        async with AsyncSession(engine) as session:
            await session.execute(text("insert into orders values (1)"))
            await (session.flush() if mend else session.commit())
            await session.execute(text("insert into lines values (1)"))
            await session.commit()

    def verify():
        orders, lines = row(path, "select (select count(*) from orders), (select count(*) from lines)")
        assert orders == lines, "an order has no lines"

    return rig_of(order), verify


class Base(DeclarativeBase):
    pass


class Wallet(Base):
    __tablename__ = "wallets"
    id: Mapped[int] = mapped_column(primary_key=True)
    cents: Mapped[int]


@finds("a top-up is lost")
def sqlalchemy_updates_what_it_has_read(mend, world):
    world.sql("drop table if exists wallets; create table wallets as select 1 as id, 0 as cents")
    done = []

    @lr.tool
    async def top_up(ctx: lr.ToolContext) -> None:
        engine = await ctx.resource("engine", lambda: engine_for(world.database.replace("://", "+asyncpg://")))
        async with AsyncSession(engine) as session, session.begin():
            wallet = await session.scalar(select(Wallet).with_for_update() if mend else select(Wallet))
            wallet.cents += 5
        done.append(5)

    def verify():
        assert world.sql("select cents from wallets")[0] >= sum(done), "a top-up is lost"

    return twice(top_up), verify


@finds("half a booking")
def aiosqlite_shares_a_connection_between_calls(mend, world):
    path = world.sqlite("create table flights (id); create table hotels (id)")

    @lr.tool
    async def book(ctx: lr.ToolContext) -> None:
        async def write(db):
            await db.execute("insert into flights values (?)", [ctx.call_id])
            await db.execute("insert into hotels values (?)", [ctx.call_id])
            await db.commit()

        if not mend:
            return await write(await ctx.resource("db", lambda: aiosqlite.connect(path)))
        async with aiosqlite.connect(path) as db:
            return await write(db)

    def verify():
        flights, hotels = row(path, "select (select count(*) from flights), (select count(*) from hotels)")
        assert flights == hotels, "half a booking"

    return twice(book), verify


@finds("the mail is lost")
def aiosqlite_marks_a_mail_as_sent_first(mend, world):
    world.posts.clear()
    path = world.sqlite("create table sent (id)")

    @lr.tool(idempotent=True)
    async def mail(ctx: lr.ToolContext) -> None:
        async with aiosqlite.connect(path) as db:
            if await db.execute_fetchall("select 1 from sent"):
                return
            if mend:
                await world.post("/mail", key=ctx.call_id)
            await db.execute("insert into sent values (1)")
            await db.commit()
            if not mend:
                await world.post("/mail", key=ctx.call_id)

    def verify(outcomes):
        assert getattr(outcomes[0], "text", "") != "ok" or world.posts, "the mail is lost"

    return rig_of(mail), verify
