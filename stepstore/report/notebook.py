"""A figure that shows itself in a notebook. A plain `Figure` does so only after pyplot has been used."""

import io

from matplotlib.figure import Figure


def as_png(figure: Figure) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        return as_png(self)
