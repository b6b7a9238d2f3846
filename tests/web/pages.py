"""What the tests of the status page share."""

MARKUP = "<img src=x onerror=alert(1)>"


def said(page, selector):
    return " | ".join(page.locator(selector).all_inner_texts()).replace("\xa0", " ")


def pids(page):
    page.wait_for_selector("#table:not([aria-busy=true])")
    return page.eval_on_selector_all("tbody tr", "rows => rows.map(row => Number(row.dataset.pid))")


def sort_by(page, title):
    page.locator("thead").get_by_role("button", name=title).click()
