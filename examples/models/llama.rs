//! A Llama-style model: RMS norm, rotary positions, grouped-query attention and a gated MLP.

use tch::{Kind, Tensor, nn, nn::Module};

use super::Layer;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub layers: i64,
    pub width: i64,
    pub heads: i64,
    pub kv_heads: i64,
    pub mlp: i64,
    pub vocabulary: i64,
    pub tied_head: bool,
    pub checkpoint: bool,
    /// The rank of adapters on q and v. With one, all else is frozen.
    pub lora: Option<i64>,
}

impl Config {
    pub const SMALL: Self = Self {
        layers: 4,
        width: 128,
        heads: 8,
        kv_heads: 2,
        mlp: 352,
        vocabulary: 256,
        tied_head: true,
        checkpoint: false,
        lora: None,
    };

    /// Llama 3.1, by its published dimensions.
    pub fn published(size: &str) -> Option<Self> {
        let (layers, width, heads, mlp) = match size.to_uppercase().as_str() {
            "8B" => (32, 4096, 32, 14_336),
            "70B" => (80, 8192, 64, 28_672),
            "405B" => (126, 16_384, 128, 53_248),
            _ => return None,
        };
        Some(Self { layers, width, heads, kv_heads: 8, mlp, vocabulary: 128_256, tied_head: false, ..Self::SMALL })
    }

    fn weight(&self, path: nn::Path, shape: &[i64], init: nn::Init) -> Tensor {
        path.var("weight", shape, init).set_requires_grad(self.lora.is_none())
    }

    fn matrix(&self, path: nn::Path, inputs: i64, outputs: i64) -> Tensor {
        self.weight(path, &[outputs, inputs], SMALL_NOISE)
    }

    fn gain(&self, path: nn::Path) -> Tensor {
        self.weight(path, &[self.width], nn::Init::Const(1.))
    }
}

const SMALL_NOISE: nn::Init = nn::Init::Randn { mean: 0., stdev: 0.02 };

#[derive(Debug)]
struct Linear {
    weight: Tensor,
    adapter: Option<[Tensor; 2]>,
}

impl Linear {
    fn new(path: nn::Path, config: &Config, inputs: i64, outputs: i64, is_adapted: bool) -> Self {
        let adapter = |rank| {
            [
                (&path / "lora_a").var("weight", &[rank, inputs], SMALL_NOISE),
                (&path / "lora_b").zeros("weight", &[outputs, rank]),
            ]
        };
        Self { adapter: config.lora.filter(|_| is_adapted).map(adapter), weight: config.matrix(path, inputs, outputs) }
    }
}

fn project(x: &Tensor, weight: &Tensor) -> Tensor {
    x.linear::<Tensor>(weight, None)
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.adapter.iter().fold(project(x, &self.weight), |base, [a, b]| base + project(&project(x, a), b))
    }
}

fn rms_norm(x: &Tensor, gain: &Tensor) -> Tensor {
    x * (x.square().mean_dim(-1, true, None) + 1e-5).rsqrt() * gain
}

fn rotate(x: &Tensor, cos: &Tensor, sin: &Tensor) -> Tensor {
    let halves = x.chunk(2, -1);
    Tensor::cat(&[&halves[0] * cos - &halves[1] * sin, &halves[0] * sin + &halves[1] * cos], -1)
}

#[derive(Debug)]
struct Block {
    head_size: i64,
    gains: [Tensor; 2],
    attention: [Linear; 4],
    mlp: [Linear; 3],
}

impl Block {
    fn new(path: nn::Path, config: &Config) -> Self {
        let (width, head_size) = (config.width, config.width / config.heads);
        let kv = config.kv_heads * head_size;
        let attention = [("q", width, true), ("k", kv, false), ("v", kv, true), ("o", width, false)];
        let mlp = [("gate", width, config.mlp), ("up", width, config.mlp), ("down", config.mlp, width)];
        Self {
            head_size,
            gains: ["attn_norm", "mlp_norm"].map(|name| config.gain(&path / name)),
            attention: attention.map(|(name, outputs, is_adapted)| {
                Linear::new(&path / "attn" / name, config, width, outputs, is_adapted)
            }),
            mlp: mlp.map(|(name, inputs, outputs)| Linear::new(&path / "mlp" / name, config, inputs, outputs, false)),
        }
    }

    fn forward(&self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Tensor {
        let ([q, k, v, o], [gate, up, down]) = (&self.attention, &self.mlp);
        let (size, normed) = (x.size(), rms_norm(x, &self.gains[0]));
        let [q, k, v] =
            [q, k, v].map(|layer| normed.apply(layer).view([size[0], size[1], -1, self.head_size]).transpose(1, 2));
        let mixed = super::attention(&rotate(&q, cos, sin), &rotate(&k, cos, sin), &v, 0., true);
        let x = x + mixed.transpose(1, 2).reshape(size).apply(o);
        let normed = rms_norm(&x, &self.gains[1]);
        x + (normed.apply(gate).silu() * normed.apply(up)).apply(down)
    }
}

#[derive(Debug)]
pub struct Llama {
    head_size: i64,
    embedding: Tensor,
    blocks: Vec<Layer<Block>>,
    gain: Tensor,
    head: Option<Tensor>,
}

impl Llama {
    pub fn new(path: &nn::Path, config: Config) -> Self {
        let table = |name| config.matrix(path / name, config.width, config.vocabulary);
        Self {
            head_size: config.width / config.heads,
            embedding: table("embed"),
            blocks: (0..config.layers)
                .map(|layer| Layer::new(Block::new(path / "layers" / layer, &config), config.checkpoint))
                .collect(),
            gain: config.gain(path / "norm"),
            head: (!config.tied_head).then(|| table("head")),
        }
    }

    /// The loss of predicting, at each position, the next number after the token there.
    pub fn loss(&self, tokens: &Tensor) -> Tensor {
        let x = Tensor::embedding(&self.embedding, tokens, -1, false, false);
        let range = |end| Tensor::arange(end, (Kind::Float, tokens.device()));
        let frequencies = (range(self.head_size / 2) * (-2. * 500_000f64.ln() / self.head_size as f64)).exp();
        let angles = range(tokens.size()[1]).outer(&frequencies).to_kind(x.kind());
        let (cos, sin) = (angles.cos(), angles.sin());
        let x = self.blocks.iter().fold(x, |x, block| {
            block.run(&[&x, &cos, &sin], |block, inputs| block.forward(inputs[0], inputs[1], inputs[2]))
        });
        // A tied weight keeps its first name, `embed`. The scope says what it is doing here.
        let _head = tch_flops::scope("head");
        let logits = project(&rms_norm(&x, &self.gain), self.head.as_ref().unwrap_or(&self.embedding));
        super::loss(&logits, &(tokens + 1).remainder(self.embedding.size()[0]))
    }
}
