"""Themes, contrast and narrow screens."""

from pages import card
from playwright.sync_api import expect

# Each text whose contrast is under 4.5, as WCAG 2 measures it. A canvas mixes the layers behind it.
FAINT_TEXTS = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const color of ["white", ...layers]) {
      canvas.fillStyle = color;
      canvas.fillRect(0, 0, 1, 1);
    }
    const linear = (it) => (it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map((it) => linear(it / 255));
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const behind = (it) => (it ? [...behind(it.parentElement), getComputedStyle(it).backgroundColor] : []);
  const hasText = (it) => [...it.childNodes].some((node) => node instanceof Text && node.data.trim());
  const isFaint = (it) => {
    const ratio = luminance([...behind(it), getComputedStyle(it).color]) / luminance(behind(it));
    return Math.max(ratio, 1 / ratio) < 4.5;
  };
  const shown = [...document.querySelectorAll("body *")].filter((it) => it.checkVisibility() && hasText(it));
  return shown.filter(isFaint).map((it) => it.textContent);
}"""

OFF_THE_SCREEN = """() => [...document.querySelectorAll(".badge, button, td, nav a, input, .card")]
  .filter((it) => it.checkVisibility() && it.getBoundingClientRect().right > innerWidth)
  .map((it) => it.textContent)"""


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    body, light, dark = page.locator("body"), "rgb(245, 246, 250)", "rgb(12, 14, 20)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(body).to_have_css("background-color", light)


def test_every_view_has_contrast_in_both_themes_and_fits_a_phone(page, cluster):
    colors = r"for n in 2 31 32 33 34 35 36 37; do printf '\033[0;%smcolor\n' $n; done"
    name = "a-name-that-is-far-too-long-for-the-screen-of-a-phone-" * 2
    job = cluster.finish(f"{colors}; [ {{index}} = 0 ] || ls /missing", "--count", "2", "--name", name)
    cluster.finish("sleep 600", "--timeout", "10ms")
    cluster.finish("true")
    waiting = cluster.submit("true", "--cpus", "64")
    cluster.submit("sleep 600", "--name", name)
    cluster.kaon("service", "start", "web", "--", "sleep", "600")
    views = {
        "work": "By id",
        "jobs": "Newest first",
        f"jobs/{job}": "Failures",
        f"jobs/{job}/tasks/1": "stdout",
        f"jobs/{waiting}": "Why it waits",
        "agents": "1 up, 0 lost",
        "agents/node-1": "What runs here",
        "services": "By name",
        "services/web": "Instances",
        "services/web/instances/0": "stderr",
        "usage": "By user",
        "": "Throughput",
    }
    page.set_viewport_size({"width": 360, "height": 740})
    for route, title in views.items():
        page.goto(f"{cluster.url}/#/{route}")
        expect(card(page, title)).to_be_visible()
        assert page.evaluate(OFF_THE_SCREEN) == [], route
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, route
        for scheme in ["light", "dark"]:
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(FAINT_TEXTS) == [], (route, scheme)
