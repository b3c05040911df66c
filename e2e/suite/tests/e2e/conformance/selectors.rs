//! Random CEL selectors.

use fastrand::Rng;

/// `GPU`, `STANDARD` and `MEMORY` are short for the two attribute maps and the capacity. Of the
/// words between a pair of `%`, one is picked.
const TESTS: &[&str] = &[
    "GPU.index %< >= !=% %0 1 2 3%",
    "GPU.index in [0, %1 2%, %3 4%]",
    "GPU.architecture %== !=% '%Hopper Ampere Turing%'",
    "STANDARD.numaNode == %0 0 1%",
    "MEMORY.compareTo(quantity('%15360Mi 16G 40Gi 80G 80Gi%')) %>= > <=% 0",
    "MEMORY.%isGreaterThan isLessThan%(quantity('%20 39.5 60%Gi').add(quantity('512Mi')))",
    "MEMORY.asInteger() / 1073741824 %>= <% %15 40 79%",
    "GPU.cudaComputeCapability.compareTo(semver('%7.5.0 8.0.0 9.0.0%')) %>= <=% 0",
    "GPU.driverVersion.%isGreaterThan isLessThan%(semver('%535.54.3 550.0.0 580.100.0%'))",
    "GPU.cudaComputeCapability.major() >= %7 8 9%",
    "cel.bind(g, GPU, g.index >= %0 1 2% && g.brand == 'Nvidia')",
    "cel.bind(m, MEMORY, cel.bind(least, quantity('%10 30%Gi'), m.isGreaterThan(least)))",
    "GPU.productName.lowerAscii().matches('%h100|a100 ^tesla [0-9]+gb%')",
    "GPU.productName.%startsWith contains endsWith%('%NVIDIA T4 0GB%')",
    "GPU.productName.split(' ')[1] in ['A100-SXM4-40GB', '%H100 T4%']",
    "['%HOPPER TURING%', 'AMPERE'].exists(name, name == GPU.architecture.upperAscii())",
    "GPU.productName.indexOf('100') %> <% 0",
    "STANDARD.pciBusID.substring(5, 6) != '%0 1 2%'",
    "%! !!%has(STANDARD.pcieRoot)",
    "STANDARD.?pcieRoot.orValue('') != 'pci0000:%00 20%'",
    "!has(device.attributes['other.example.com'].model)",
];

/// These fail on every GPU. If one failed on some alone, the scheduler's answer would depend on the
/// order of the devices: it stops at the first failure, where Aliquot passes over that GPU.
const FAULTS: &[&str] = &[
    "GPU.colour == 'green'",
    "device.attributes['other.example.com'].model == 'x'",
    "GPU.index / (GPU.index - GPU.index) == 1",
    "GPU.productName > 3",
    "MEMORY.isLessThan(quantity(GPU.brand))",
    "GPU.driverVersion.isLessThan(semver(GPU.brand))",
];

pub fn sound(rng: &mut Rng) -> String {
    match rng.u8(..10) {
        0 => format!("{} && {}", draw(rng, TESTS), draw(rng, TESTS)),
        1..=3 => format!("{} || {}", draw(rng, TESTS), draw(rng, TESTS)),
        // CEL ignores a failure that cannot change the result.
        4 => format!("({} || true) && {}", faulty(rng), draw(rng, TESTS)),
        _ => draw(rng, TESTS),
    }
}

pub fn faulty(rng: &mut Rng) -> String {
    draw(rng, FAULTS)
}

fn draw(rng: &mut Rng, templates: &[&str]) -> String {
    let parts = rng
        .choice(templates)
        .expect("there are some")
        .split('%')
        .enumerate();
    let parts = parts.map(|(n, part)| match n % 2 {
        0 => part,
        _ => rng
            .choice(Vec::from_iter(part.split(' ')))
            .expect("there is a word"),
    });
    String::from_iter(parts)
        .replace("GPU", "device.attributes['gpu.aliquot.dev']")
        .replace("STANDARD", "device.attributes['resource.kubernetes.io']")
        .replace("MEMORY", "device.capacity['gpu.aliquot.dev'].memory")
}
