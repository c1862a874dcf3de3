//! The node's own cuBLASLt, as a baseline for `bench gemm`. No check uses it.

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};

use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtMatmulAlgo_t as Algorithm, cublasLtMatmulDescAttributes_t as Setting,
    cublasLtMatmulHeuristicResult_t as Heuristic, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as Layout, cudaDataType_t as Element,
};
use libloading::Library;

use crate::gpu::gemm::{DataType, Operands};
use crate::gpu::timing::Load;
use crate::gpu::{Buffer, Cause, Device, Error, Place, Result};

type Handle = *mut c_void;

const WORKSPACE_BYTES: u64 = 256 << 20;
const HEURISTICS: usize = 8;
const NOT_SUPPORTED: u32 = 15;

/// Calls a function of the library, given each argument with its C type, and returns its status.
macro_rules! status {
    ($library:expr, $function:ident($($argument:expr => $type:ty),* $(,)?)) => {
        // SAFETY: the types are those of cublasLt.h. Handles come from this library and outlive the call; other
        // pointers are to live values of the size passed with them, or to device buffers of the layouts' sizes.
        unsafe {
            let function = $library.get::<unsafe extern "C" fn($($type),*) -> u32>(stringify!($function));
            function.map(|function| function($($argument),*))
        }
        .map_err(|error| Error::new(Cause::Environment, format!("cuBLASLt: {error}")))
    };
}

macro_rules! call {
    ($library:expr, $function:ident $arguments:tt) => {
        checked(stringify!($function), status!($library, $function $arguments)?)
    };
}

fn checked(call: &str, status: u32) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(Error::new(Cause::Environment, format!("{call} returned status {status}"))),
    }
}

pub struct CublasLt<'d> {
    device: &'d dyn Device,
    // Never unloaded, since its handles are never freed: the worker ends with the benchmark.
    library: &'static Library,
    handle: Handle,
    workspace: Buffer<'d>,
}

/// One product, with the algorithms that the library's heuristic offers for it.
pub struct Product<'l> {
    lt: &'l CublasLt<'l>,
    operands: &'l Operands<'l>,
    description: Handle,
    layouts: [Handle; 3],
    /// The bits of 1 in the type that the product is scaled in.
    one: u64,
    pub algorithms: Vec<Algorithm>,
    pub chosen: usize,
}

impl<'d> CublasLt<'d> {
    /// Loads the library at `path`, or the newest on the library path.
    pub fn open(device: &'d dyn Device, path: Option<&str>) -> Result<Self> {
        let names = path.map_or(vec!["libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so"], |path| vec![path]);
        // SAFETY: loading runs the initialisers of a library that the user asked for.
        let library = names.iter().find_map(|name| unsafe { Library::new(*name) }.ok()).ok_or_else(|| {
            let message = format!("could not load {}; put its folder on LD_LIBRARY_PATH", names.join(" or "));
            Error::new(Cause::Environment, message)
        })?;
        let library: &Library = Box::leak(Box::new(library));
        let mut handle = null_mut();
        call!(library, cublasLtCreate(&mut handle => *mut Handle))?;
        Ok(Self { device, library, handle, workspace: device.buffer(WORKSPACE_BYTES, Place::Device)? })
    }

    fn layout(&self, element: Element, rows: u32, columns: u32, batch: u32) -> Result<Handle> {
        let (mut layout, stride) = (null_mut(), u64::from(rows) * u64::from(columns));
        call!(self.library, cublasLtMatrixLayoutCreate(
            &mut layout => *mut Handle, element => Element, rows.into() => u64, columns.into() => u64, rows.into() => i64
        ))?;
        let settings: [(Layout, &[u8]); 2] = [
            (Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch.to_ne_bytes()),
            (Layout::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride.to_ne_bytes()),
        ];
        for (which, value) in settings.into_iter().filter(|_| batch > 1) {
            call!(self.library, cublasLtMatrixLayoutSetAttribute(
                layout => Handle, which => Layout, value.as_ptr() => *const u8, value.len() => usize
            ))?;
        }
        Ok(layout)
    }

    /// The same product as ours, in the same output type and accumulation mode. `None` if the library has none.
    pub fn product<'l>(&'l self, operands: &'l Operands<'l>) -> Result<Option<Product<'l>>> {
        use {Compute::*, Element::*};
        let data_type = operands.problem.data_type;
        let (input, output, compute) = match data_type {
            DataType::Fp64 => (CUDA_R_64F, CUDA_R_64F, CUBLAS_COMPUTE_64F),
            DataType::Fp32 => (CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F),
            DataType::Tf32 => (CUDA_R_32F, CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32),
            DataType::Fp16 => (CUDA_R_16F, CUDA_R_16F, CUBLAS_COMPUTE_32F),
            DataType::Bf16 => (CUDA_R_16BF, CUDA_R_16BF, CUBLAS_COMPUTE_32F),
            DataType::E4m3 => (CUDA_R_8F_E4M3, CUDA_R_16BF, CUBLAS_COMPUTE_32F),
            DataType::E5m2 => (CUDA_R_8F_E5M2, CUDA_R_16BF, CUBLAS_COMPUTE_32F),
            DataType::Int8 => (CUDA_R_8I, CUDA_R_32I, CUBLAS_COMPUTE_32I),
        };
        let (scale, one) = match data_type {
            DataType::Fp64 => (CUDA_R_64F, 1_f64.to_bits()),
            DataType::Int8 => (CUDA_R_32I, 1),
            _ => (CUDA_R_32F, 1_f32.to_bits().into()),
        };
        let (library, mut description, mut preference) = (self.library, null_mut(), null_mut());
        call!(library, cublasLtMatmulDescCreate(&mut description => *mut Handle, compute => Compute, scale => Element))?;
        let settings: [(Setting, &[u8]); 2] = [
            (Setting::CUBLASLT_MATMUL_DESC_TRANSA, &1_u32.to_ne_bytes()),
            (Setting::CUBLASLT_MATMUL_DESC_FAST_ACCUM, &[u8::from(data_type.is_fp8())]),
        ];
        for (which, value) in settings {
            call!(library, cublasLtMatmulDescSetAttribute(
                description => Handle, which => Setting, value.as_ptr() => *const u8, value.len() => usize
            ))?;
        }

        // The library is column-major, so our C = A * transpose(B) is its transpose(B) * A.
        let matrices = &operands.matrices;
        let (k, batch) = (matrices.k_bytes / data_type.input_bytes(), matrices.batch);
        let layouts @ [b, a, c] = [
            self.layout(input, k, matrices.n, batch)?,
            self.layout(input, k, matrices.m, batch)?,
            self.layout(output, matrices.n, matrices.m, batch)?,
        ];
        call!(library, cublasLtMatmulPreferenceCreate(&mut preference => *mut Handle))?;
        call!(library, cublasLtMatmulPreferenceSetAttribute(
            preference => Handle, Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES => Preference,
            &WORKSPACE_BYTES => *const u64, 8 => usize
        ))?;
        // SAFETY: a heuristic result is integers and a status, of which zero is "success".
        let (mut found, mut count) = (unsafe { std::mem::zeroed::<[Heuristic; HEURISTICS]>() }, 0);
        let status = status!(library, cublasLtMatmulAlgoGetHeuristic(
            self.handle => Handle, description => Handle, b => Handle, a => Handle, c => Handle, c => Handle,
            preference => Handle, HEURISTICS as u32 => u32, found.as_mut_ptr() => *mut Heuristic, &mut count => *mut u32
        ))?;
        if status == NOT_SUPPORTED || data_type == DataType::E5m2 && status != 0 {
            return Ok(None);
        }
        checked("cublasLtMatmulAlgoGetHeuristic", status)?;
        let algorithms: Vec<Algorithm> = found.iter().take(count as usize).map(|result| result.algo).collect();
        Ok((count > 0).then_some(Product { lt: self, operands, description, layouts, one, algorithms, chosen: 0 }))
    }
}

impl Load for Product<'_> {
    fn enqueue(&mut self, _slot: usize, launches: u32) -> Result<()> {
        let (lt, matrices, [b, a, c]) = (self.lt, &self.operands.matrices, self.layouts);
        for _ in 0..launches {
            call!(lt.library, cublasLtMatmul(
                lt.handle => Handle, self.description => Handle, &self.one => *const u64,
                matrices.b => u64, b => Handle, matrices.a => u64, a => Handle, &0 => *const u64,
                matrices.c => u64, c => Handle, matrices.c => u64, c => Handle,
                from_ref(&self.algorithms[self.chosen]) => *const Algorithm,
                lt.workspace.address => u64, WORKSPACE_BYTES => u64, lt.device.native_stream() => usize
            ))?;
        }
        Ok(())
    }
}
