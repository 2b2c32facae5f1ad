"""The benchmark's results as Markdown tables and a chart."""

from statistics import median

# A measure, the two results whose ratio it is, and the least (or, if negative, most) it should be.
TARGETS = [
    ("tabular epoch, stock / orca", "tabular stock epoch_s", "tabular orca epoch_s", 4.5),
    ("tabular epoch, tuned / orca", "tabular tuned epoch_s", "tabular orca epoch_s", 2.5),
    ("tabular epoch, Ray / orca", "tabular ray epoch_s", "tabular orca epoch_s", 6),
    ("tabular epoch, limit / orca", "tabular limit epoch_s", "tabular orca epoch_s", 0.85),
    ("tabular, whole fit, stock / orca", "tabular stock total_s", "tabular orca total_s", 2.5),
    ("tabular epoch, default / compiled", "tabular compiled default_s", "tabular compiled compiled_s", 1.3),
    ("10M rows, whole fit, stock / orca", "tenfold stock total_s", "tenfold orca total_s", 3.5),
    ("ensemble on 64 numbers, products / step", "columns ensemble_step products_ms", "columns ensemble_step step_ms", 0.6),
    ("ensemble on raw rows, products / step", "raw ensemble_step products_ms", "raw ensemble_step step_ms", 0.6),
    ("tabular epoch, 4 workers / 2", "tabular orca-4 epoch_s", "tabular orca epoch_s", -1.5),
    ("recommender epoch, stock / orca", "recommender stock epoch_s", "recommender orca epoch_s", 3.5),
    ("recommender epoch, limit / orca", "recommender limit epoch_s", "recommender orca epoch_s", 0.75),
    ("image epoch, stock / orca", "images stock epoch_s", "images orca epoch_s", 1.1),
    ("image epoch, stock / orca in bf16", "images stock epoch_s", "images orca-bf16 epoch_s", 2),
    ("100 MB model, epoch, tuned / orca", "large tuned epoch_s", "large orca epoch_s", 1),
    ("100 MB model, steps alone, tuned / orca", "large tuned epoch_s", "large orca steps_s", 1),
    ("tabular epoch, with its snapshot / without", "tabular orca epoch_s", "tabular orca steps_s", -1.02),
    ("100 MB model, with its snapshot / without", "large orca epoch_s", "large orca steps_s", -1.02),
    ("moving an array column / floor", "tabular move spark_s", "tabular move floor_s", -1.15),
    ("moving 64 columns / floor", "columns move spark_s", "columns move floor_s", -1),
    ("array column, Spark / Dataset", "tabular move spark_s", "tabular move dataset_s", 4),
    ("64 columns, Spark / Dataset", "columns move spark_s", "columns move dataset_s", 4),
    ("array column, first step, Delta / Parquet", "tabular from_delta delta_s", "tabular from_delta parquet_s", -1.3),
    ("64 columns, first step, Delta / Parquet", "columns from_delta delta_s", "columns from_delta parquet_s", -1.3),
    ("array column, UDF / transform", "tabular infer udf_s", "tabular infer transform_s", 1.3),
    ("64 columns, UDF / transform", "columns infer udf_s", "columns infer transform_s", 1.3),
    ("array column, cached UDF / predict", "tabular infer udf_cached_s", "tabular infer predict_s", 1.3),
    ("64 columns, cached UDF / predict", "columns infer udf_cached_s", "columns infer predict_s", 1.3),
    ("second estimator / first", "tabular resources second_s", "tabular resources first_s", -0.5),
    ("idle callbacks / none", "tabular resources idle_callbacks_s", "tabular resources plain_s", -1.03),
    ("worker memory / its data", "tabular resources 1x_worker_mb", "tabular resources share_mb", -1.3),
    ("time, 10x the rows / 1x", "tabular resources 10x_s", "tabular resources 1x_s", -12),
    ("worker memory at 10x / budget", "tabular resources 10x_worker_mb", "tabular resources budget_mb", -1),
    ("encoding, Spark ML / in fit", "raw encode spark_ml_s", "raw encode in_fit_s", 3),
    ("encoding, Spark ML / the encoder alone", "raw encode spark_ml_s", "raw encode alone_s", 3),
    ("encoding, 10x the rows / 1x", "raw encode 10x_s", "raw encode in_fit_s", -12),
    ("epoch, raw rows / encoded before", "raw encoded_epoch raw_s", "raw encoded_epoch before_s", -1.1),
    ("worker memory, all values distinct / budget", "raw distinct worker_mb", "raw distinct budget_mb", -1),
    ("one row, scikit-learn / orca", "raw one_row scikit_ms", "raw one_row orca_ms", 3),
    ("one row, a larger vocabulary / the usual", "raw one_row larger_ms", "raw one_row orca_ms", -1.05),
    ("Parquet to Parquet, UDF / orca", "tabular files udf_s", "tabular files orca_s", 2.5),
    ("the same with all columns", "tabular files udf_all_s", "tabular files orca_all_s", 2.5),
    ("first step, Ray on Spark / Spark's tasks", "tabular on_ray first_step_s", "tabular on_spark first_step_s", -2),
    ("epoch, Spark's tasks / Ray on Spark", "tabular on_spark epoch_s", "tabular on_ray epoch_s", -1.1),
    ("search, stock / orca", "tabular search_stock total_s", "tabular search_orca total_s", 7),
    ("search, Ray Tune / orca", "tabular search_tune total_s", "tabular search_orca total_s", 1.3),
    ("a backtest of 3 folds / their epochs", "tabular backtest total_s", "tabular backtest epochs_s", -1.15),
    ("the rows that it reads / the table's", "tabular backtest read_rows", "tabular backtest table_rows", -1),
    ("an epoch on texts, plain / by length", "large lengths plain_s", "large lengths grouped_s", 2),
    ("ranking, 10x the rows / 1x", "large ranking 10x_s", "large ranking 1x_s", -12),
    ("tabular, whole fit, stock / local", "tabular stock total_s", "tabular orca-local total_s", 3.3),
    ("images, whole fit, tuned / local", "images tuned total_s", "images orca-local total_s", 1),
    ("100 MB model, whole fit, tuned / local", "large tuned total_s", "large orca-local total_s", 1),
    ("a step, a sparse table of 10M rows / 1M", "tabular sparse 10m_ms", "tabular sparse 1m_ms", -1.3),
    ("16,000 rows, 100 partitions / 4", "tabular partitions 100_s", "tabular partitions 4_s", -2.5),
    ("a step, with preprocess ahead / alone", "tabular preprocess ahead_ms", "tabular preprocess alone_ms", -1.15),
    ("GPU epoch, a plain loop / orca", "tabular gpu plain_s", "tabular gpu orca_s", 0.9),
]  # fmt: skip


def tables(results):
    lines = ["| Ratio | Measured | Target | Met |", "|---|---|---|---|"]
    for name, *keys, target in TARGETS:
        above, below = (results.get(tuple(key.split())) for key in keys)
        if above and below:
            ratio = median(above) / median(below)
            met = ratio >= target if target > 0 else ratio <= -target
            bound = f"{'≥' if target > 0 else '≤'} {abs(target)}"
            lines.append(f"| {name} | {ratio:.2f} | {bound} | {'yes' if met else '**no**'} |")
    lines += ["", "| Workload | Run | Median (least to most) |", "|---|---|---|"]
    for run in dict.fromkeys(key[:2] for key in results):
        cells = [
            f"{key[2]} {median(values):.3g} ({min(values):.3g} to {max(values):.3g})"
            for key, values in results.items()
            if key[:2] == run
        ]
        lines.append(f"| {run[0]} | {run[1]} | {', '.join(cells)} |")
    return "\n".join(lines)


def chart(results, path):
    from matplotlib import pyplot

    panels = {}
    for (workload, contender, what), values in results.items():
        if what == "epoch_s" and contender not in ("orca-4", "on_spark", "on_ray"):
            panels.setdefault(workload, {})[contender] = median(values)
    size = (3 * len(panels), 2.6)
    figure, row = pyplot.subplots(1, len(panels), figsize=size, squeeze=False, layout="constrained")
    for axes, (workload, seconds) in zip(row[0], panels.items(), strict=True):
        names = sorted(seconds, key=seconds.get, reverse=True)
        colours = ["C0" if name.startswith("orca") else "0.7" for name in names]
        bars = axes.barh(names, [seconds[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=workload, xlabel="seconds an epoch", xlim=(0, 1.3 * max(seconds.values())))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
