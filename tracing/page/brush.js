// Draws rectangles and text on the canvas, in the theme's colours.

class Brush {
  constructor(canvas, view) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d", { alpha: false });
    this.view = view;
    this.model = view.model;
    this.readTheme();
  }

  readTheme() {
    const style = getComputedStyle(document.body);
    const known = new Map();
    this.family = style.fontFamily;
    this.colour = (name) => {
      if (!known.has(name)) known.set(name, style.getPropertyValue(`--${name}`));
      return known.get(name);
    };
  }

  font(style) {
    this.context.font = `${style} ${this.family}`;
  }

  fill(colour, x, y, width, height, alpha = 1) {
    this.context.globalAlpha = alpha;
    this.context.fillStyle = this.colour(colour);
    this.context.fillRect(x, y, width, height);
    this.context.globalAlpha = 1;
  }

  /** A slice, with a gap after it and round corners where it is wide enough for them. */
  box(colour, x, y, width, height, alpha = 1) {
    const { context } = this;
    if (width < 6 || height < 6) {
      const gap = width >= 6 ? 1 : width > 3 ? 0.5 : 0;
      return this.fill(colour, x, y, width - gap, height, alpha);
    }
    context.globalAlpha = alpha;
    context.fillStyle = this.colour(colour);
    context.beginPath();
    context.roundRect(x, y, width - 1, height, 3);
    context.fill();
    context.globalAlpha = 1;
  }

  fits(text, width) {
    return text.length < width && this.context.measureText(text).width <= width;
  }

  /** Writes as much of the text as fits in the width, and returns the width taken. */
  text(colour, text, x, y, width = Infinity) {
    const { context } = this;
    let length = Math.min(text.length, Math.floor(width / 3), 300);
    while (length >= Math.min(text.length, 4)) {
      const shown = shorten(text, length);
      const taken = context.measureText(shown).width;
      if (taken <= width) {
        context.fillStyle = this.colour(colour);
        context.fillText(shown, x, y);
        return taken;
      }
      length = Math.min(length - 1, Math.floor((length * width) / taken));
    }
    return 0;
  }

  /** A time's x, kept near the canvas, since huge coordinates are drawn wrongly. */
  x(time) {
    return Math.max(this.view.gutter - 4, Math.min(this.view.x(time), this.view.width + 4));
  }

  /** The y of the middle of a task's slice. */
  middle(task) {
    const row = this.model.row(task);
    return this.view.y(row) + row.height / 2;
  }
}
