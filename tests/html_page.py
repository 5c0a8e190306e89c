"""Parse the pages that `report` and `compare` write."""

from html.parser import HTMLParser


class Page(HTMLParser):
    """The tags and texts of an HTML file, which must load nothing from elsewhere."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert all(value.startswith("data:") for key, value in attributes if key in ("src", "href"))

    def handle_data(self, text):
        self.texts.append(text)
