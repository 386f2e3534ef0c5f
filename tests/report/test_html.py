"""The HTML report, in headless Chromium."""

import csv
import shlex
import shutil
from itertools import combinations
from operator import itemgetter

import numpy as np
import pytest
from commands import run_cli
from playwright.sync_api import expect, sync_playwright
from synthetic_corpora import CHILDREN_PER_TOPIC, make_hierarchical_corpus

from topicvae import TopicModel, assign, topic_trends, typical_texts, write_report
from topicvae.io.cells import escape_csv_cell
from topicvae.report import embedded_rows, html
from topicvae.report.exact_search import find_exact_matches

MARKUP = '</script><img src="missing.png" onerror="console.error(1)"><!-- <b>$title</b>'
CORPUS, LABELS = make_hierarchical_corpus()
IS_IN_FIRST_BROAD_TOPIC = LABELS // CHILDREN_PER_TOPIC == 0
# The first rows of the data. All but the last two have topic words, and those two are outliers.
SPECIAL_TEXTS = [
    f"{CORPUS[0] * 3} the flight was Cancelled",
    f"cancelled, with no ice\n cream {CORPUS[1]}",
    f"nice service, cream on ICE {CORPUS[2]}",
    f"salt &amp; pepper in der Straße, don’t {CORPUS[3]}",
    f"needle {MARKUP} {CORPUS[4]}",
    f'=HYPERLINK("x");@SUM(1) 航班取消了ＡＴＭ 취소했어요 {CORPUS[5]}',
    "cancelled",
    "",
]
TEXTS = SPECIAL_TEXTS + CORPUS
# The first broad topic grows in every group: it alone has rows in December.
DATES = [""] * len(SPECIAL_TEXTS) + [
    "2024-12-31" if is_first and row % 4 else f"2024-0{1 + row % 9}-01"
    for row, is_first in enumerate(IS_IN_FIRST_BROAD_TOPIC)
]
GROUPS = {
    "stars": ["1" if row % 5 < 3 else MARKUP for row in range(len(TEXTS))],
    "region": [f"Northwestern {row % 11}" for row in range(len(TEXTS))],
}
DESKTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True}
BOXES_EXPRESSION = "elements => elements.map((element) => element.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def directory(model_directory, topic_model, tmp_path_factory):
    """data.csv, a model whose first broad topic is named `MARKUP`, and report.html."""
    directory = tmp_path_factory.mktemp("report")
    with (directory / "data.csv").open("w", newline="") as file:
        rows = zip(DATES, *GROUPS.values(), TEXTS, strict=True)
        csv.writer(file).writerows([("Date", *GROUPS, "body"), *rows])
    shutil.copytree(model_directory, directory / "model")
    first_broad_topic = assign(topic_model, ["broad0w1"], assign_outliers=True)["topic_1"][0]
    assert run_cli("rename", directory / "model", f"1.{first_broad_topic}", MARKUP) == 0
    options = ["--out", directory / "report.html", "--title", MARKUP, "--group-columns", "STARS", "region"]
    assert run_cli("report", directory / "model", directory / "data.csv", *options, "--period", "month") == 0
    return directory


@pytest.fixture(scope="module")
def assignments(topic_model):
    return {name: np.array(values) for name, values in assign(topic_model, TEXTS).items()}


@pytest.fixture(scope="module")
def browser_pages():
    """One desktop page and one phone page, with the list of their console messages, errors and network requests."""
    executable_path = shutil.which("chromium")
    assert executable_path, "Install Chromium: make browser"
    with sync_playwright() as playwright:
        browser, errors = playwright.chromium.launch(executable_path=executable_path), []
        pages = [browser.new_context(**options).new_page() for options in (DESKTOP, PHONE)]
        for page in pages:
            page.on("console", lambda message: errors.append(message.text))
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
        yield *pages, errors


def wait_until_loaded(page):
    page.wait_for_selector("body[aria-busy=false]")


def open_report(page, path, fragment=""):
    page.goto("about:blank")
    page.goto(path.as_uri() + fragment)
    wait_until_loaded(page)
    return page


@pytest.fixture
def blank_page(browser_pages):
    """The desktop page. Any console message, uncaught error or network request fails the test."""
    page, _, errors = browser_pages
    errors.clear()
    yield page
    if page.url.startswith("file:"):
        page.evaluate("localStorage.clear()")
    assert not errors


@pytest.fixture
def page(blank_page, directory):
    return open_report(blank_page, directory / "report.html")


@pytest.fixture
def phone_page(blank_page, browser_pages, directory):
    return open_report(browser_pages[1], directory / "report.html")


def download_file(page, button_name):
    with page.expect_download() as download:
        page.get_by_role("button", name=button_name).click()
    return download.value.path()


def download_rows(page, table_name):
    with download_file(page, f"Download {table_name}").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def set_fragment(page, fragment):
    page.evaluate("(fragment) => { location.hash = fragment }", fragment)


def search(page, query):
    page.get_by_role("searchbox").fill(query)
    expect(page.locator("#texts-title")).to_have_text(f"Search results for {query}")


def select_filter(page, name, option):
    page.get_by_role("combobox", name=name).select_option(option)


def apply_edit(page, key, action, value):
    set_fragment(page, f"topic={key}")
    page.get_by_role("button", name=action, exact=True).click()
    field = page.locator("#dialog-field > *")
    (field.fill if action == "Rename" else field.select_option)(value)
    page.get_by_role("button", name="Apply").click()


def get_boxes(page, selector):
    return page.locator(selector).evaluate_all(BOXES_EXPRESSION)


def test_url_holds_the_view_through_back_forward_and_reload(page):
    def read_view():
        values = page.locator("#controls input, #controls select").evaluate_all("all => all.map(({ value }) => value)")
        return values, page.locator("#summary, #name, #size, #texts-note").all_inner_texts()

    views = [read_view()]
    for change in (
        lambda: select_filter(page, "stars", MARKUP),
        lambda: select_filter(page, "From", "2024-03"),
        lambda: page.locator("#topic-0\\.3").click(),
        lambda: search(page, '"noise1" & é'),
    ):
        change()
        views.append(read_view())
    assert all(first[1] != second[1] for first, second in combinations(views, 2))
    for navigate, expected_views in ((page.go_back, views[-2::-1]), (page.go_forward, views[1:])):
        for expected_view in expected_views:
            navigate()
            assert read_view() == expected_view
    page.reload()
    wait_until_loaded(page)
    assert read_view() == views[-1]
    set_fragment(page, "topic=9.9&from=never&group.stars=6")
    expect(page.locator("#name")).to_have_text("All topics")
    assert read_view() == views[0]


def test_search_finds_every_row_with_the_whole_words_and_phrases(page):
    expected_rows = {
        "cancelled": [0, 1, 6],
        "ice": [1, 2],
        '"ice cream"': [1],
        "“ICE  cream": [1],
        "cream ice": [1, 2],
        "cancel": [],
        "취소": [],
        "amp": [],
        '"salt & pepper" STRASSE don\'t': [3],
        "取消 atm": [5],
        "no (such* thing\\": [],
    }
    for query, rows in expected_rows.items():
        set_fragment(page, "q=" + query.replace("&", "%26"))
        expect(page.locator("#texts-note")).to_have_text(f"{len(rows)} matching row{'s' * (len(rows) != 1)}.")
        labels = page.locator("#rows .metadata span").all_inner_texts()
        assert sorted(int(label.split()[1]) - 1 for label in labels) == rows == find_exact_matches(TEXTS, query)
    expect(page.locator("#legend")).to_contain_text("No topic")

    search(page, "noise7")
    matching_rows = [row for row, text in enumerate(TEXTS) if "noise7" in text.split()]
    assert sorted(int(row["row_number"]) - 1 for row in download_rows(page, "the rows")) == matching_rows
    expect(page.locator("#topic-all mark")).to_have_text(str(len(matching_rows)))


def test_late_match_is_highlighted_and_its_text_expands(page):
    search(page, "flight cancelled")
    expect(page.locator("#rows mark")).to_have_text(["flight", "Cancelled"])
    expect(page.locator(".topic")).to_have_count(3)  # the root and one path
    page.get_by_role("button", name="Full text").click()
    expect(page.locator("#rows p").first).to_have_text(TEXTS[0])


def test_partial_count_gives_the_quoted_command_for_all_rows(blank_page, directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(html, "MAX_PAGE_BYTES", 0)
    monkeypatch.setattr(embedded_rows, "CHUNK_LENGTH", 30_000)
    data_path, path = shutil.copy(directory / "data.csv", tmp_path / "it's $HOME.csv"), tmp_path / "report.html"
    assert run_cli("report", directory / "model", data_path, "--out", path, "--where", "stars=1") == 0
    assert f"of {GROUPS['stars'].count('1')} rows (body), dates by " in capsys.readouterr().err
    assert tmp_path.name not in path.read_text()
    page = open_report(blank_page, path, "#q=noise7")
    rows = download_rows(page, "the rows")
    assert rows
    assert all(row["text"] == TEXTS[int(row["row_number"]) - 1] for row in rows if int(row["row_number"]) > 8)
    search(page, '-it\'s "$(a) `b`"')
    expect(page.locator("#texts-note")).to_contain_text("This count is partial")
    expect(page.locator("#summary")).to_contain_text("at least 0")
    assert shlex.split(page.locator("#search-command").inner_text()) == [
        *("topicvae", "search", "model", ' -it\'s "$(a) `b`"', "--data", data_path.name, "--where=stars=1"),
        *("--exact", "--out", "rows.xlsx"),
    ]


def test_counts_and_outliers_follow_the_filters_which_can_be_cleared(page, assignments):
    def format_counts(mask):
        outlier_count = assignments["is_outlier"][mask].sum()
        return f"608 rows: {mask.sum() - outlier_count} in topics and {outlier_count} outlier"

    is_one_star, summary = np.array(GROUPS["stars"]) == "1", page.locator("#summary")
    expect(summary).to_contain_text(format_counts(np.ones(608, bool)))
    select_filter(page, "stars", "1")
    expect(summary).to_contain_text(f"{is_one_star.sum()} of {format_counts(is_one_star)}")
    expect(page.locator("#topic-0\\.3 .count")).to_have_text(str((assignments["topic_0"][is_one_star] == 3).sum()))
    select_filter(page, "stars", MARKUP)
    assert not assignments["is_outlier"][~is_one_star].all()
    expect(page.locator("#topic-outliers .count")).to_have_text(str(assignments["is_outlier"][~is_one_star].sum()))

    select_filter(page, "To", "2024-02")
    select_filter(page, "From", "2024-05")
    expect(page.get_by_role("combobox", name="To")).to_have_value("2024-05")
    select_filter(page, "To", "2024-03")
    expect(page.get_by_role("combobox", name="From")).to_have_value("2024-03")
    search(page, "noise1")
    page.get_by_role("button", name="Clear filters").click()
    expect(summary).to_have_text(f"{format_counts(np.ones(608, bool))}s.")
    expect(page.get_by_role("searchbox")).to_have_value("")


def test_markup_is_rendered_as_text_and_entities_are_decoded(page):
    search(page, "needle")
    for selector in ("h1", "#rows li", "#groups", "#trend-values", "#ranking", "#map-legend"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)
    search(page, "pepper")
    expect(page.locator("#rows")).to_contain_text("salt & pepper")


def test_ranking_equals_topic_trends_and_ignores_a_change_in_group_mix(page, topic_model, tmp_path):
    expected = topic_trends(topic_model, TEXTS, DATES, groups=GROUPS, period="month")
    expect(page.locator("#changes-note")).to_contain_text(expected.attrs["comparison"].replace("-01 on", " on"))
    expect(page.locator("#ranking tbody th").first).to_have_text(MARKUP)
    expect(page.locator(".topic").filter(has_text="$title")).to_contain_text("▲")
    actual = {row["id"]: row for row in download_rows(page, "the changes")}
    for row in expected.itertuples():
        assert actual[f"{row.layer}.{row.topic}"]["trend"] == row.trend
        assert float(actual[f"{row.layer}.{row.topic}"]["change_low"]) == pytest.approx(row.change_low, abs=1e-6)

    # The group "new" starts in February, and has the first broad topic alone. January 2 has four rows.
    is_new = IS_IN_FIRST_BROAD_TOPIC & (np.arange(600) % 3 > 0)
    dates = np.where(is_new | (np.arange(600) % 2 > 0), "2024-02-01", "2024-01-01")
    dates[np.flatnonzero(IS_IN_FIRST_BROAD_TOPIC & ~is_new)[:4]] = "2024-01-02"
    write_report(topic_model, CORPUS, tmp_path / "mix.html", dates=dates, groups={"is_new": is_new}, period="day")
    open_report(page, tmp_path / "mix.html")
    expect(page.locator("#changes-summary")).to_contain_text("No clear rise or fall. The share of")
    expect(page.locator(".topic .change")).to_have_count(0)
    assert min(int(row["period_rows"]) for row in download_rows(page, "the chart's values")) > 4


def test_downloads_contain_the_filtered_values(page, assignments, topic_model):
    set_fragment(page, "topic=1.0&group.stars=1")
    is_one_star = np.array(GROUPS["stars"]) == "1"
    is_selected = is_one_star & (assignments["topic_1"] == 0)
    topics = {row["id"]: row for row in download_rows(page, "the topics as CSV")}
    assert (len(topics), int(topics["1.0"]["rows"])) == (16, is_selected.sum())
    for table_name in ("the rows", "the map's points"):
        rows = download_rows(page, table_name)
        assert sorted(int(row["row_number"]) - 1 for row in rows) == np.flatnonzero(is_selected).tolist()
    for table_name, mask in (("the shares by region", True), ("the chart's values", np.array(DATES) != "")):
        rows = download_rows(page, table_name)
        assert sum(int(row["rows"]) for row in rows if row["id"] == "1.0") == (is_selected & mask).sum()
    for chart_name in ("topics", "chart", "map"):
        content = download_file(page, f"Download the {chart_name} as PNG").read_bytes()
        assert content.startswith(b"\x89PNG")
        assert len(content) > 30_000  # a blank image of this size is smaller


def test_csv_cells_are_escaped_as_in_python(page):
    search(page, "hyperlink")
    assert [row["text"] for row in download_rows(page, "the rows")] == [f"'{TEXTS[5]}"]
    rng, symbols = np.random.default_rng(0), [*"''  ==++--@＝＋－＠115٣..,e%a\t\n\x1f\x85\ufeff"]
    cells = ["".join(rng.choice(symbols, rng.integers(6))) for _ in range(3000)]
    assert page.evaluate("(cells) => cells.map(escapeCsvCell)", cells) == list(map(escape_csv_cell, cells))


def test_map_keeps_disjoint_labels_when_it_zooms_and_redraws(page):
    def validate_labels():
        boxes = get_boxes(page, "#map text")
        assert boxes
        for a, b in combinations(boxes, 2):
            assert min(a["right"], b["right"]) <= max(a["left"], b["left"]) or min(a["bottom"], b["bottom"]) <= max(
                a["top"], b["top"]
            )
        return len(boxes)

    def get_width():
        return max(box["width"] for box in get_boxes(page, "#map .active"))

    assert validate_labels() >= 10
    initial_width = get_width()
    page.get_by_role("button", name="Zoom in").click()
    validate_labels()
    page.locator("#map").press("+")
    assert get_width() > 2 * initial_width
    page.get_by_role("button", name="Whole map").click()
    assert get_width() == initial_width
    select_filter(page, "stars", "1")
    assert validate_labels() >= 10

    search(page, "needle")
    expect(page.locator("#map-note")).to_contain_text("In color: 0")  # its row has the other rating
    select_filter(page, "stars", "All")
    page.locator("#map").scroll_into_view_if_needed()
    (box,) = get_boxes(page, "#map .active")
    page.mouse.click(box["x"], box["y"])
    expect(page.locator("#map-text")).to_contain_text("Row 5 ")


def test_topic_shows_its_typical_rows_and_its_siblings_as_nearest_topics(page, topic_model):
    page.locator("#topic-0\\.3").click()
    typical = typical_texts(topic_model, TEXTS, layer=0, n=1).set_index("topic").loc[3]
    expect(page.locator("#rows .metadata").first).to_contain_text(f"Row {typical['row'] + 1} ")
    expect(page.locator("#texts")).to_contain_text("as in typical_texts, its index is 0")

    parents = topic_model.parents(0)
    siblings = {f"0.{topic}" for topic in np.flatnonzero(parents == parents[3])} - {"0.3"}
    rows = download_rows(page, "the nearest topics")
    assert {row["id"] for row in rows[:2]} == siblings
    page.locator("#nearest-topics button").first.click()
    expect(page.locator("#size")).to_contain_text(f"Topic {rows[0]['id']} ")
    expect(page.locator("#name")).to_be_in_viewport(ratio=1)


def test_keyboard_reaches_topics_chart_values_and_map_points(page):
    page.get_by_role("button", name=f"Topics under {MARKUP}").focus()
    page.keyboard.press("Enter")
    expect(page.locator("#tree .topic")).to_have_count(2 + 16 - CHILDREN_PER_TOPIC)
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".topic:focus")).to_have_attribute("aria-current", "true")
    december_count = DATES.count("2024-12-31")
    expect(page.locator("#trend-values tbody tr").first).to_contain_text(f"{december_count}100.0%")
    for key in ("Home", "ArrowRight"):
        page.get_by_role("slider").press(key)
    expect(page.locator("#trend-values")).to_contain_text(f"2024-02: {DATES.count('2024-02-01')} rows")
    page.locator("#map").press("Enter")
    expect(page.locator("#map-text")).to_contain_text("broad0w")


def test_phone_shows_whole_tables_large_targets_and_the_selected_title(phone_page, assignments):
    page = phone_page
    page.locator("#topic-1\\.0").tap()
    expect(page.locator("#name")).to_be_in_viewport(ratio=1)
    apply_edit(page, "1.0", "Rename", "W" * 200)
    sizes = [(box["width"], box["height"]) for box in get_boxes(page, "button:visible, input:visible, select:visible")]
    assert np.min(sizes) >= 44
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert max(box["right"] for box in get_boxes(page, "td, th")) <= 390
    assert not page.locator("td, th").evaluate_all("all => all.some((cell) => cell.scrollWidth > cell.clientWidth)")
    page.get_by_role("button", name="Undo").tap()

    region_tables = page.locator("#groups section").last
    assert region_tables.locator("thead th").filter(has_text="Northwestern").count() == 11
    is_in_cell = (assignments["topic_1"] == 0) & (np.array(GROUPS["region"]) == "Northwestern 0")
    expect(region_tables.locator("td small").first).to_have_text(str(is_in_cell.sum()))
    page.get_by_role("slider").tap(position={"x": 45, "y": 100})
    expect(page.locator("#trend-values")).to_contain_text("2024-01: ")
    page.locator("#map").scroll_into_view_if_needed()
    (map_box,), label_box = get_boxes(page, "#map"), get_boxes(page, "#map text")[0]
    assert map_box["top"] <= label_box["top"]
    page.touchscreen.tap(label_box["x"] + label_box["width"] / 2, label_box["y"] + label_box["height"] / 2)
    expect(page.locator("#map-text li")).to_be_in_viewport()


def test_edits_apply_at_once_survive_a_reload_and_can_be_undone(page, assignments, topic_model):
    parents = topic_model.parents(0)
    new_parent = f"1.{(parents[3] + 1) % 4}"
    initial_list = page.locator("#tree").inner_text()
    apply_edit(page, "0.3", "Rename", MARKUP.upper())
    expect(page.get_by_role("alert")).to_contain_text("is already called")
    page.get_by_role("button", name="Cancel").click()
    apply_edit(page, "0.3", "Rename", "=Lost  luggage")
    apply_edit(page, "0.5", "Merge", "0.3")
    expect(page.locator("#name")).to_have_text("=Lost luggage")
    apply_edit(page, "0.3", "Move", new_parent)
    page.reload()
    wait_until_loaded(page)
    expect(page.locator("#size")).to_contain_text(f"Topic 0.3 · {np.isin(assignments['topic_0'], [3, 5]).sum()} rows")
    expect(page.locator("#topic-0\\.5")).to_have_count(0)
    assert [(row["id"], row["name"], row["parent"], row["merge_into"]) for row in download_rows(page, "edits")] == [
        ("0.3", "'=Lost luggage", new_parent, ""),
        ("0.5", topic_model.names(0)[5], f"1.{parents[5]}", "0.3"),
    ]
    for _ in range(3):
        page.get_by_role("button", name="Undo").click()
    assert page.locator("#tree").inner_text() == initial_list
    expect(page.locator("#edits")).to_be_hidden()


@pytest.mark.parametrize(
    "edits",
    [
        "Rename a0 Refunds; Merge a1 a0; Merge a0 b0; Move b0 C; Move a2 D; Merge D C; Rename C Billing",
        "Merge B A; Move a0 C; Move a1 C; Move a2 D; Rename A Delivery",  # A keeps only the subtopics of B
    ],
)
def test_downloaded_edits_give_the_model_the_tree_of_the_page(page, directory, topic_model, tmp_path, edits):
    keys = {}  # A is a broad topic, and a0 its first child
    for parent, letter in enumerate("abcd"):
        children = np.flatnonzero(topic_model.parents(0) == parent)
        keys |= {letter.upper(): f"1.{parent}"} | {f"{letter}{i}": f"0.{child}" for i, child in enumerate(children)}
    for action, topic, value in map(str.split, edits.split(";")):
        apply_edit(page, keys[topic], action, keys.get(value, value))
    expected_rows = download_rows(page, "the topics as CSV")

    model_path = shutil.copytree(directory / "model", tmp_path / "model")
    edits_path = shutil.copy(download_file(page, "Download edits"), tmp_path / "topic-edits.csv")
    assert run_cli("edit", model_path, "--from", edits_path) == 0
    model = TopicModel.from_pretrained(model_path).set_descriptions({keys["C"]: MARKUP})
    write_report(model, TEXTS, tmp_path / "report.html")
    open_report(page, tmp_path / "report.html", f"#topic={keys['C']}")
    expect(page.locator("#description")).to_have_text(MARKUP)
    expect(page.locator("#edits")).to_be_hidden()
    rows = download_rows(page, "the topics as CSV")
    select_fields = itemgetter("id", "parent", "rows")
    assert sorted(map(select_fields, rows)) == sorted(map(select_fields, expected_rows))
    assert {row["id"]: row["name"] for row in rows}[keys[topic]] == value


def test_reload_asks_for_confirmation_if_edits_cannot_be_stored(page):
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('', 'QuotaExceededError') } }")
    apply_edit(page, "0.3", "Rename", "Refunds")
    expect(page.locator("#edits")).to_contain_text("cannot store")
    dialog_types = []
    page.once("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    page.reload()
    assert dialog_types == ["beforeunload"]


@pytest.mark.usefixtures("short_training")
def test_single_layer_model_without_dates_or_groups(blank_page, tmp_path):
    write_report(TopicModel(2).fit(CORPUS[:50]), CORPUS[:50], tmp_path / "report.html")
    page = open_report(blank_page, tmp_path / "report.html", "#topic=0.1")
    expect(page.locator("#rows li")).to_have_count(5)
    expect(page.locator("#time:visible, #changes:visible, #move:visible")).to_have_count(0)
    page.get_by_role("button", name="Show more").click()
    assert page.locator("#rows li").count() > 5


def test_truncated_file_reports_its_missing_texts(blank_page, directory, tmp_path):
    (tmp_path / "report.html").write_bytes((directory / "report.html").read_bytes()[:-1000])
    expect(open_report(blank_page, tmp_path / "report.html").locator("#texts-note")).to_contain_text("is incomplete")
