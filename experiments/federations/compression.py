"""What compressed and event-triggered uploads cost in accuracy."""

from common import accuracy, draw, panels, run

CHANNELS = {
    "none": {},
    "trigger 0.25": {"trigger": {"rate": 0.25}},
    "8 bits": {"compression": {"bits": 8}},
    "top 6.5%": {"compression": {"top_k": 0.065}},
    "top 10%, 8 bits": {"compression": {"top_k": 0.1, "bits": 8}},
    "1 bit": {"compression": {"bits": 1}},
    "top 1%, 4 bits": {"compression": {"top_k": 0.01, "bits": 4}},
}


def make():
    figure, axes = panels(2)
    for axis, strategy in zip(axes, ("fedavg", "consensus"), strict=True):
        sent = {
            name: sum(run(strategy=strategy, **channel)["curves"]["bytes_up"])
            for name, channel in CHANNELS.items()
        }
        for marker, (name, channel) in zip("os^vDP*", CHANNELS.items(), strict=True):
            ratio, score = sent["none"] / sent[name], accuracy(strategy=strategy, **channel)
            print(f"{strategy}, {name}: {ratio:.1f} times fewer bytes, {score:.1f}%")
            axis.semilogx(ratio, score, marker, ms=7, label=name)
        axis.set(title=f"{strategy} on digits", xlabel="times fewer bytes up", ylim=(85, 100))
        axis.set_ylabel("test accuracy, %")
    axes[1].legend(ncols=2)
    return figure


draw(make)
