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
    "GPU.productName.split(' ').exists(word, word.upperAscii() in ['TESLA', '%H100 T4%'])",
    "GPU.productName.indexOf('100') %> <% 0",
    "STANDARD.pciBusID.substring(5, 6) != '%0 1 2%'",
    "%! !!%has(STANDARD.pcieRoot)",
    "STANDARD.?pcieRoot.orValue('') != 'pci0000:%00 20%'",
    "!has(device.attributes['other.example.com'].model)",
];

/// These fail on every GPU.
const FAULTS: &[&str] = &[
    "GPU.colour == 'green'",
    "device.attributes['other.example.com'].model == 'x'",
    "GPU.index / (GPU.index - GPU.index) == 1",
    "GPU.productName > 3",
    "MEMORY.isLessThan(quantity(GPU.brand))",
    "GPU.driverVersion.isLessThan(semver(GPU.brand))",
];

pub fn selector(rng: &mut Rng) -> String {
    let expression = match rng.u8(..10) {
        0 => format!("{} && {}", test(rng), test(rng)),
        1..=3 => format!("{} || {}", test(rng), test(rng)),
        _ => test(rng),
    };
    expression
        .replace("GPU", "device.attributes['gpu.aliquot.dev']")
        .replace("STANDARD", "device.attributes['resource.kubernetes.io']")
        .replace("MEMORY", "device.capacity['gpu.aliquot.dev'].memory")
}

fn test(rng: &mut Rng) -> String {
    let templates = if rng.u8(..100) < 8 { FAULTS } else { TESTS };
    let parts = rng.choice(templates).unwrap().split('%').enumerate();
    let parts = parts.map(|(n, part)| match n % 2 {
        0 => part,
        _ => rng.choice(Vec::from_iter(part.split(' '))).unwrap(),
    });
    parts.collect()
}
