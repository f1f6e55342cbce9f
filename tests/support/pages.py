"""Questions for a page that is open in a tab. `page` in a script is the viewer's own object."""

MIDDLE_OF = """name => {
    page.draw();
    const task = page.model.search(name).next(0);
    const time = (page.model.start[task] + page.model.end[task]) / 2;
    return [page.view.x(time), page.canvas.getBoundingClientRect().top + page.painter.middle(task)];
}"""


def window(tab):
    return tab.evaluate("[page.view.from, page.view.to]")


def picture(tab):
    return tab.evaluate("page.draw(), page.canvas.toDataURL()")


def pixel(tab, x, y):
    script = """([x, y]) => {
        page.draw();
        y -= page.canvas.getBoundingClientRect().top;
        return [...page.painter.context.getImageData(x, y, 1, 1).data.slice(0, 3)];
    }"""
    return tab.evaluate(script, [x, y])


def rectangles(tab):
    """How many a frame draws. The page can draw nothing after this."""
    script = """() => {
        let count = 0;
        page.painter.context.fillRect = () => count++;
        page.draw();
        return count;
    }"""
    return tab.evaluate(script)


def point_at(tab, microseconds, y):
    """Where on the screen a time is, at `y` pixels from the top of the drawing."""
    script = "([time, y]) => [page.view.x(time), page.canvas.getBoundingClientRect().top + y]"
    return tab.evaluate(script, [microseconds * 1000, y])


def drag_on_axis(tab, start, end):
    tab.mouse.move(*point_at(tab, start, 10))
    tab.mouse.down()
    tab.mouse.move(*point_at(tab, end, 10))
    tab.mouse.up()


def selected(tab):
    return tab.inner_text("#details h3")


def details(tab):
    """The details panel's terms and what it says of each."""
    terms, values = (tab.locator(f"#details {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return {term: " ".join(value.split()) for term, value in zip(terms, values, strict=True)}


def rows(tab, panel):
    """The text of each cell of a tab's table, which must be the one in view."""
    assert tab.is_visible(f"#{panel}")
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return tab.locator(f"#{panel} tbody tr").evaluate_all(script)


def reload(tab):
    tab.reload()
    tab.wait_for_selector("body[data-ready]")


def band_point(tab, name):
    """Where on the screen the middle of a step's or a span's band is."""
    script = """name => {
        page.draw();
        const { row, start, end } = page.model.bands.find(band => band.name === name);
        const y = Math.floor(row.top + row.height / 2) - page.view.scroll;
        return [page.view.x((start + end) / 2), page.canvas.getBoundingClientRect().top + y];
    }"""
    return tab.evaluate(script, name)


def is_on_screen(tab, point):
    """Whether a point is at a height where the drawing shows, below its axis."""
    box = tab.locator("#lanes").bounding_box()
    return box["y"] + 26 < point[1] < box["y"] + box["height"]
