"""An MkDocs hook that adds the README, as the home page, and the changelog to the site."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    for source, page in (("README.md", "index.md"), ("CHANGELOG.md", "CHANGELOG.md")):
        text = Path(config.config_file_path).with_name(source).read_text("utf-8")
        files.append(File.generated(config, page, content=text.replace("](docs/", "](")))
    return files
