"""Finds the parts of a page, and does what a person does there."""

import re

from playwright.sync_api import Locator, Page, expect


def card(page: Page, name: str) -> Locator:
    return page.get_by_role("region", name=name, exact=True)


def rows(page: Page, name: str) -> Locator:
    return card(page, name).locator("tbody tr")


def state(page: Page) -> Locator:
    return page.locator(".heading .badge")


def figure(page: Page, name: str) -> Locator:
    return page.locator(".figures > div").filter(has=page.get_by_text(name, exact=True)).locator("strong")


def sign_in(page: Page, token: str) -> None:
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Throughput")).to_be_visible()


def confirm(within: Page | Locator, verb: str) -> None:
    """Presses a button, and says yes to its question."""
    button = within.get_by_role("button", name=verb, exact=True)
    button.click()
    button.page.get_by_role("dialog").get_by_role("button", name=re.compile(f"^{verb} ")).click()


def wait_for_redraw(page: Page) -> None:
    """Returns after a drawing that began after the call."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: "whoami" in request.url)
