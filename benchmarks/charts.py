"""Prints the tables and draws the charts of docs/performance.md from the results in docs/results."""

import json
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
RESULTS_DIRECTORY = DOCS_DIRECTORY / "results"
CHART_MODELS = ["dense", "embedding", "small_layers", "convnet"]
UNTUNED_MODELS = ["resnet", "transformer", "lstm"]


def load_results(filename):
    lines = (RESULTS_DIRECTORY / filename).read_text().splitlines()
    return [json.loads(line) for line in lines]


def group_by_stack_and_model(results):
    results_by_stack = {}
    for result in results:
        results_by_stack.setdefault(result["stack"], {})[result["model"]] = result
    return results_by_stack


def load_adam_speed_results(micro_batch_size, interface_name):
    criteria = {"micro_batch_size": micro_batch_size, "interface": interface_name, "optimizer": "Adam"}
    results = [result for result in load_results("speed.jsonl") if criteria.items() <= result.items()]
    return group_by_stack_and_model(results)


def format_speed_cell(result):
    return f"{result['speedup']:.1f}x"


def format_sizing_cell(result):
    """Format the automatic sizes, then the throughput of the slowest of them relative to the fastest of all sizes.

    An asterisk marks a size if micro-batches of more than twice that size also fit in memory.
    """
    throughputs = result["samples_per_second"]
    lowest_auto_throughput = min(throughputs[str(size)] for size in result["auto_sizes"])
    relative_throughput = lowest_auto_throughput / max(throughputs.values())
    size_labels = []
    for size, is_underestimated in zip(result["auto_sizes"], result["is_underestimated"]):
        size_labels.append(f"{size}\\*" if is_underestimated else str(size))
    return f"{', '.join(size_labels)}; {relative_throughput:.0%}"


def print_table(results_by_stack, model_names, format_cell):
    """Print a Markdown table with one row per stack and one column per model."""
    header = ["Stack", *model_names]
    table_rows = [header, ["---"] * len(header)]
    for stack, results in results_by_stack.items():
        cells = [format_cell(results[name]) if name in results else "" for name in model_names]
        table_rows.append([stack, *cells])
    for table_row in table_rows:
        print("| " + " | ".join(table_row) + " |")
    print()


def print_speed_tables():
    print_table(load_adam_speed_results(4, "fit"), CHART_MODELS + UNTUNED_MODELS, format_speed_cell)
    for interface_name in ("fit", "split"):
        results_by_stack = load_adam_speed_results(32, interface_name)
        print_table(results_by_stack, ["recommender", "convnet", "transformer"], format_speed_cell)


def print_sizing_table():
    results = sorted(load_results("sizing.jsonl"), key=lambda result: result["stack"])
    model_names = sorted({result["model"] for result in results})
    print_table(group_by_stack_and_model(results), model_names, format_sizing_cell)


def save_figure(figure, filename):
    FigureCanvasAgg(figure).print_figure(str(DOCS_DIRECTORY / filename), dpi=100)


def draw_speed_chart():
    results_by_stack = load_adam_speed_results(4, "fit")
    figure = Figure(figsize=(8, 4), tight_layout=True)
    axes = figure.add_subplot(
        111,
        yscale="log",
        ylabel="speedup over the fastest alternative",
        title="fit with Adam, micro-batch size 4, 8 accumulation steps",
    )
    group_width = 0.8
    bar_width = group_width / len(results_by_stack)
    group_positions = np.arange(len(CHART_MODELS))
    for index, (stack, results) in enumerate(results_by_stack.items()):
        speedups = np.array([results[name]["speedup"] for name in CHART_MODELS])
        axes.bar(group_positions + index * bar_width, speedups - 1, bar_width, bottom=1, label=stack)
    axes.set_xticks(group_positions + (group_width - bar_width) / 2, CHART_MODELS)
    axes.set_yticks([1, 2, 5, 10, 20], ["1x", "2x", "5x", "10x", "20x"])
    axes.axhline(1, color="black", linewidth=0.8)
    axes.legend(fontsize=8)
    save_figure(figure, "speed.png")


def draw_memory_chart():
    peaks_by_size = json.loads((RESULTS_DIRECTORY / "memory.json").read_text())
    micro_batch_sizes = [int(size) for size in peaks_by_size]
    figure = Figure(figsize=(6, 3.2), tight_layout=True)
    axes = figure.add_subplot(111, xlabel="micro-batch size (256 is plain fit)", ylabel="peak MB above the idle model")
    axes.plot(micro_batch_sizes, list(peaks_by_size.values()), "o-")
    axes.set_xticks(micro_batch_sizes)
    axes.set_ylim(bottom=0)
    save_figure(figure, "memory.png")


def main():
    print_speed_tables()
    print_sizing_table()
    draw_speed_chart()
    draw_memory_chart()


if __name__ == "__main__":
    main()
