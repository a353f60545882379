from playwright.sync_api import expect

from tests.browser.lab import open_lab

CELL = """%%memguard preflight --gpu T4
from torch import nn, optim, randint  # <img src=x>
batch_size = 64
layers = [nn.Embedding(50_000, 1024), nn.TransformerEncoderLayer(1024, 8, batch_first=True), nn.Linear(1024, 50_000)]
model = nn.Sequential(*layers).cuda()
optimizer = optim.AdamW(model.parameters())
for step in range(10_000):
    ids = randint(50_000, (batch_size, 512), device="cuda")
    nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_card_shows_its_picture_its_fix_and_working_sliders(tmp_path):
    with open_lab(tmp_path, width=700) as lab:
        lab.create("a.ipynb", ["%load_ext memguard", CELL])
        lab.run(0)
        card = lab.run(1)
        expect(card).to_contain_text("Does not fit on the T4")
        assert card.get_by_alt_text("Memory through the step").evaluate("image => image.naturalWidth") > 0
        expect(card.locator("pre").first).to_contain_text("-batch_size = 64")
        expect(card).to_contain_text("The largest batch that fits is")
        controls = card.locator(".memguard-sliders")
        for name, position, verdict in (
            ("card", None, "✓ Fits"),
            ("length", None, "✕ Does not fit"),
            ("batch", "0", "✓ Fits"),
        ):
            slider = controls.get_by_label(name)
            slider.fill(position or slider.get_attribute("max"))
            expect(controls).to_contain_text(verdict)
        assert lab.page.locator("img[src=x]").count() == 0
        assert card.locator(".memguard").evaluate("card => card.scrollWidth <= card.clientWidth + 1")
