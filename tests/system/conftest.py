import pytest
from playwright.sync_api import expect

from tests.support import browser as browsing
from tests.support.panel import Person

expect.set_options(timeout=60_000)


@pytest.fixture
def visit():
    """Opens a browser of someone's own. Any script error or blocked resource in any of them fails the test."""
    problems = []
    with browsing.chromium() as browser:

        def open_page(url, person=None, **options):
            """`person` is a name to log in with, or someone who has a login to share."""
            page = browser.new_context(
                base_url=url, permissions=["clipboard-read", "clipboard-write"], reduced_motion="reduce", **options
            ).new_page()
            page.on("pageerror", lambda error: problems.append(error.stack or error.message))
            page.on("console", lambda note: "Content Security Policy" in note.text and problems.append(note.text))
            page.on("dialog", lambda dialog: dialog.accept())
            if isinstance(person, Person):
                page.context.add_cookies(
                    [{"name": name, "value": value, "url": url} for name, value in person.cookies.items()]
                )
                page.goto("/")
            return browsing.log_in(page, person) if isinstance(person, str) else page

        yield open_page
    assert problems == []
