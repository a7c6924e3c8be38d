"""The authors' layers in plain float64 PyTorch. Nothing here comes from leanseg."""

import torch
import torch.nn.functional as F


class Checkpoint:
    """Draws each layer's tensors at its first use, so a forward pass writes the state dict."""

    def __init__(self):
        self.state = {}

    def conv(self, name, x, outputs, size, stride=1, dilation=1):
        key, inputs = f"{name}.weight", x.shape[1]
        if key not in self.state:
            self.state[key] = torch.randn(outputs, inputs, size, size) / (inputs * size**2) ** 0.5
        weight = self.state[key].double()
        return F.conv2d(x, weight, None, stride, dilation * (size // 2), dilation)

    def norm(self, name, x, activated=True):
        keys = [f"{name}.{key}" for key in ("running_mean", "running_var", "weight", "bias")]
        if keys[0] not in self.state:  # with this input's statistics, so that the signal lasts
            var, mean = torch.var_mean(x.float(), (0, 2, 3), correction=0)
            weight = (0.5 + torch.rand_like(mean)) * torch.randn_like(mean).sign()
            values = mean, var + 0.01, weight, 0.3 * torch.randn_like(mean)
            self.state.update(zip(keys, values, strict=True))
        mean, var, weight, bias = (self.state[key].double().view(-1, 1, 1) for key in keys)
        y = (x - mean) / (var + 1e-5).sqrt() * (weight.abs() + 1e-5) + bias
        return F.leaky_relu(y, 0.01) if activated else y


def vistas_logits(net, x, width):
    """WideResNet-38 A2, the head and the classifier. `width` maps a true count of channels."""
    x = net.conv("body.mod1.conv1", x, width(64), 3)
    for stage, depth, widths, dilation in [
        (2, 3, (128, 128), 1),
        (3, 3, (256, 256), 1),
        (4, 6, (512, 512), 1),
        (5, 3, (512, 1024), 2),
        (6, 1, (512, 1024, 2048), 4),
        (7, 1, (1024, 2048, 4096), 4),
    ]:
        if stage < 4:
            x = F.max_pool2d(x, 3, 2, 1)
        sizes = (3, 3) if len(widths) == 2 else (1, 3, 1)
        for index in range(1, depth + 1):
            name, stride = f"body.mod{stage}.block{index}", 2 if (stage, index) == (4, 1) else 1
            y = net.norm(f"{name}.bn1", x)
            if index == 1:
                x = net.conv(f"{name}.proj_conv", y, width(widths[-1]), 1, stride)
            for number, (channels, size) in enumerate(zip(widths, sizes, strict=True), 1):
                if number > 1:
                    y, stride = net.norm(f"{name}.convs.bn{number}", y), 1
                y = net.conv(
                    f"{name}.convs.conv{number}", y, width(channels), size, stride, dilation
                )
            x = x + y
    x, hidden = net.norm("body.bn_out", x), width(256)

    maps = [
        net.conv(f"head.map_convs.{index}", x, hidden, 3 if index else 1, 1, rate)
        for index, rate in enumerate((1, 12, 24, 36))
    ]
    local = net.conv("head.red_conv", net.norm("head.map_bn", torch.cat(maps, 1)), hidden, 1)
    rows, columns = (min(84, side) for side in x.shape[2:])
    edges = (columns - 1) // 2, columns // 2, (rows - 1) // 2, rows // 2
    context = F.pad(F.avg_pool2d(x, (rows, columns), 1), edges, mode="replicate")
    context = net.conv("head.global_pooling_conv", context, hidden, 1)
    context = net.conv("head.pool_red_conv", net.norm("head.global_pooling_bn", context), hidden, 1)
    logits = net.conv("cls", net.norm("head.red_bn", local + context), 65, 1)
    return logits + net.state.setdefault("cls.bias", 0.1 * torch.randn(65)).view(-1, 1, 1)
