//! The picture that kernels/render/ should give, drawn on the CPU.

use serde::{Deserialize, Serialize};

const SIDE: u32 = 32;
/// Of a plate, which is 16 × 16 cells of two triangles.
pub const VERTICES: u32 = 16 * 16 * 6;
/// Rounding to eight bits may differ by one, and the arithmetic before it by another.
const TOLERANCE: u8 = 2;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Scene {
    pub width: u32,
    pub height: u32,
    pub objects: u32,
    pub lights: u32,
    pub seed: u32,
    pub planted: bool,
}

fn colour(bits: u32) -> [f32; 3] {
    [0, 8, 16].map(|shift| f32::from((bits >> shift) as u8) / 255.0)
}

fn slant(height: u32) -> u32 {
    height >> 11
}

impl Scene {
    /// Where no plate lies.
    pub const GROUND: u32 = 0x80_8080;

    fn draw(&self, thing: u32, field: u32) -> u32 {
        let x = self.seed.wrapping_add(thing.wrapping_mul(4)).wrapping_add(field);
        let x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
        let x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
        x ^ x >> 16
    }

    fn place(&self, thing: u32) -> [u32; 2] {
        [self.draw(thing, 0) % self.width, self.draw(thing, 1) % self.height]
    }

    /// The height and the colour of the highest plate at each pixel.
    fn plates(&self, from_sun: bool) -> Vec<(u32, u32)> {
        let mut top = vec![(0, Self::GROUND); (self.width * self.height) as usize];
        for plate in 0..self.objects {
            let own = (plate.wrapping_mul(40_503) % 65_536 + 1, self.draw(plate, 2));
            let [x, y] = self.place(plate).map(|corner| corner + u32::from(from_sun) * slant(own.0));
            for (y, x) in
                (y..self.height.min(y + SIDE)).flat_map(|y| (x..self.width.min(x + SIDE)).map(move |x| (y, x)))
            {
                let pixel = &mut top[(y * self.width + x) as usize];
                *pixel = own.max(*pixel);
            }
        }
        top
    }

    /// Says how a picture of RGBA bytes differs from the right one, if it does.
    pub fn check(&self, picture: &[u8]) -> Option<String> {
        let (plates, from_sun) = (self.plates(false), self.plates(true));
        let lamps = (0..self.lights).map(|lamp| (self.place(!lamp).map(|at| at as f32), colour(self.draw(!lamp, 2))));
        let lamps = Vec::from_iter(lamps);
        let mut wrong = (0..).zip(plates.iter().zip(picture.as_chunks::<4>().0)).filter_map(
            |(place, (&(height, albedo), actual))| {
                let (x, y) = (place % self.width, place / self.width);
                let [seen_x, seen_y] = [x, y].map(|at| at + slant(height));
                let is_shaded = seen_x < self.width
                    && seen_y < self.height
                    && from_sun[(seen_y * self.width + seen_x) as usize].0 > height;
                let (above, mut light) = (96.0 - height as f32 / 1024.0, [0.0; 3]);
                for ([lamp_x, lamp_y], colour) in &lamps {
                    let nearness =
                        above / ((lamp_x - x as f32).powi(2) + (lamp_y - y as f32).powi(2) + above * above).sqrt();
                    light = std::array::from_fn(|channel| light[channel] + colour[channel] * nearness.powi(3));
                }
                let lit =
                    |channel: usize| if is_shaded { 0.2 } else { 0.6 } + 0.4 * light[channel] / (1.0 + light[channel]);
                let expected: [u8; 3] =
                    std::array::from_fn(|channel| (255.0 * colour(albedo)[channel] * lit(channel) + 0.5) as u8);
                expected.iter().zip(actual).any(|(a, b)| a.abs_diff(*b) > TOLERANCE).then_some((x, y, expected, actual))
            },
        );
        let (x, y, expected, actual) = wrong.next()?;
        Some(format!(
            "{} pixels are wrong; ({x}, {y}) is {:?} and should be {expected:?}",
            1 + wrong.count(),
            &actual[..3]
        ))
    }
}
