"""The console of `create_app`, in FastAPI under uvicorn, in Chromium."""

from playwright.sync_api import expect

from console import shop
from console.conftest import Owner, press, served


def test_tenants_see_and_do_only_what_they_may(tmp_path, visit):
    with Owner.of(shop.rig, tmp_path / "shop.db") as owner:
        for id in "acme/1", "globex/1":
            owner.gate(id)
    with served(tmp_path, "-m", "uvicorn", "console.shop:app", "--port", "0") as server:
        url = f"{server.link}/agent/console"
        page = visit(url)
        expect(page.locator("#note")).to_contain_text("Refused")
        page.goto(f"{url}#token=staff")
        expect(page.locator("#rows .id")).to_have_count(2)
        assert "staff" not in page.url + server.output + server.log

        page = visit(f"{url}#view=waiting", cookie="acme.auditor")
        press(page, "Approve")
        expect(page.locator("article output")).to_contain_text("Refused: you are not allowed to do this")
        page.goto(f"{url}#view=session&id=globex/1")
        expect(page.locator("#note")).to_contain_text("Refused")

        page = visit(f"{url}#view=trouble", cookie="acme")
        expect(page.locator("#note")).to_have_text("There is no trouble.")
        page.goto(f"{url}#state=running")
        expect(page.locator("#note")).to_have_text("There are no sessions with these filters.")
        page.goto(f"{url}#view=trouble")
        page.click("#to-sessions")
        expect(page.locator("#rows .id")).to_have_text(["acme/1"])
        page.click("#rows .id")
        expect(page.frame_locator("iframe").locator("#transcript")).to_contain_text("refund")
        press(page, "Approve")
        expect(page.locator("article output")).to_have_text("Approved.")

        server.terminate()
        server.wait(60)
        page.evaluate("dispatchEvent(new Event('online'))")
        expect(page.locator("#alarm")).to_contain_text("Offline")
